"""INDEX → results: between texts, images and articles."""
