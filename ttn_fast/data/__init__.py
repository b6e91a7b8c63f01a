"""Which samples a step sees, and the loaders that deliver them."""
