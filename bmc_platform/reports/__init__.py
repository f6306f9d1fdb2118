"""Comparison tables and the HTML report."""
