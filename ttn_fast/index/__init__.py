"""The INDEX: building it, updating it and searching it."""
