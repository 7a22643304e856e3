"""The HTTP APIs of OpenAI, Anthropic, Ollama and llama-server over some models. It needs the `server` extra."""

from sfi_gguf.server.listener import Server, listen
from sfi_gguf.server.models import Models
from sfi_gguf.server.offers import Offer
from sfi_gguf.server.settings import Settings

__all__ = ["Models", "Offer", "Server", "Settings", "listen"]
