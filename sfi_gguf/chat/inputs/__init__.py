"""A path in, text out: one reader for each format."""
