"""Tokens in, events out: text, reasoning and tool calls."""
