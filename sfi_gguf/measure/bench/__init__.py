"""`sfi-gguf bench`: speed."""
