"""CORPUS → TARGETS: clean the words, fit the topic model, and store each article's topics."""
