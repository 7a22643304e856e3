"""Slow-Fast Inference for llama.cpp: a long context nearly as fast as a short one.

`import sfi_gguf as llama_cpp` works: every other name of llama-cpp-python is here too, from our private copy.
"""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

from .errors import ContextError, InputError, ModelError, SfiError, StateError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .chat.conversation import Conversation
    from .chat.document import Document, read_files
    from .chat.events import Coverage, Event, Logprob, Message, Reasoning, Result, Source, Text, ToolCall, ToolCallPart
    from .chat.model import Model
    from .chat.options import Options
    from .chat.reply import Reply
    from .dropin.llama import Llama
    from .engine.stats import SfiStats
    from .models import local_models
    from .policy import SfiConfig

__all__ = [
    "ContextError",
    "Conversation",
    "Coverage",
    "Document",
    "Event",
    "InputError",
    "Llama",
    "Logprob",
    "Message",
    "Model",
    "ModelError",
    "Options",
    "Reasoning",
    "Reply",
    "Result",
    "SfiConfig",
    "SfiError",
    "SfiStats",
    "Source",
    "StateError",
    "Text",
    "ToolCall",
    "ToolCallPart",
    "local_models",
    "read_files",
]

# In a checkout, this folder hides the installed package, which alone has the built parts.
__path__ = pkgutil.extend_path(__path__, __name__)

_HOMES = {
    "Conversation": ".chat.conversation",
    "Coverage": ".chat.events",
    "Document": ".chat.document",
    "Source": ".chat.events",
    "ToolCallPart": ".chat.events",
    "local_models": ".models",
    "read_files": ".chat.document",
    "Llama": ".dropin.llama",
    "Model": ".chat.model",
    "Options": ".chat.options",
    "Reply": ".chat.reply",
    "SfiConfig": ".policy",
    "SfiStats": ".engine.stats",
    **dict.fromkeys(("Event", "Logprob", "Message", "Reasoning", "Result", "Text", "ToolCall"), ".chat.events"),
}


def __getattr__(name: str) -> Any:
    # NumPy and the native library load on first use, so that `sfi-gguf --help` does not wait for them.
    if name in _HOMES:
        value = getattr(importlib.import_module(_HOMES[name], __name__), name)
    elif name.startswith("__") or not name.isidentifier():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    elif importlib.util.find_spec(f".{name}", __name__):
        value = importlib.import_module(f".{name}", __name__)
    else:
        value = getattr(importlib.import_module("._llama_cpp", __name__), name)
    globals()[name] = value
    return value
