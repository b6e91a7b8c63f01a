"""Training a model further on labels, with the trainer's own loop."""
