"""MODEL → INDEX: pictures and texts as vectors."""
