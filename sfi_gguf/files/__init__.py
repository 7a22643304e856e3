"""A path in, text out: one reader for each format. Each imports its library only when it is used."""
