"""TARGETS → MODEL: teach the network to predict an article's topics from its pictures."""
