"""The HTTP APIs of OpenAI, Anthropic, Ollama and llama-server over a `Model`. It needs the `server` extra."""

from sfi_gguf.server.listener import Server, listen
from sfi_gguf.server.settings import Settings

__all__ = ["Server", "Settings", "listen"]
