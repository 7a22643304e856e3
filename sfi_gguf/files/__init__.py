"""A path in, text out: one reader for each format. A reader and its library are imported only when they are used."""
