"""Downloading the pictures that a MediaWiki dump names."""
