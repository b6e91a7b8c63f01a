"""Keyword search: BM25 over an index's captions, titles and articles, through tantivy."""
