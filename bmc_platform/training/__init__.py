"""The fast training step, the loop around it, and its adapter to Ray Train."""
