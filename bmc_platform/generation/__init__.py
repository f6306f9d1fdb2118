"""One way to generate over a Ray Dataset, with three engines."""
