"""A run → one HTML file with the paper's figures for it."""
