"""`sfi-gguf eval`: fidelity."""
