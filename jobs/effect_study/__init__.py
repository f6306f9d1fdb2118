"""The effect study's task, untrained model and rule-based editor. Run it with `python -m`."""
