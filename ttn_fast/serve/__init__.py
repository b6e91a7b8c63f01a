"""INDEX → a search page and its JSON API."""
