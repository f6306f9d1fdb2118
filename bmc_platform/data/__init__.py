"""File formats to conversations and pairs, chat rendering, and the token diff."""
