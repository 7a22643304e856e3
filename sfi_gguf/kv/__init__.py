"""Which context serves a prompt, how large it may grow, and its KV on disk."""
