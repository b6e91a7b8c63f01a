"""SOURCE → CORPUS: read articles, and pack every picture once as a uniform JPEG."""
