"""Benchmarks, answer checking, judges and statistics, over an OpenAI-compatible URL."""
