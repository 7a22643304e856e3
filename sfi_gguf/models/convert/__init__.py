"""A safetensors checkpoint in, a GGUF file out."""
