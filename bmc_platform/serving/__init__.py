"""The OpenAI-compatible Ray Serve application."""
