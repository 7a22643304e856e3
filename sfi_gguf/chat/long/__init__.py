"""Replies about files that are not read whole: from the passages that a search finds, or from notes on each part."""
