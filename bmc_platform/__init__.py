"""Turn preference data into a better language model, and know that it is better."""
