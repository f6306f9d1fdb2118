"""The shipped job files and the samples that they read."""
