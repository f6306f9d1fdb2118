"""Editing losers into closely matched winners, and building pairs from questions."""
