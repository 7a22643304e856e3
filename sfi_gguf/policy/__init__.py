"""Token ids in, a step plan out. Nothing here touches a tensor or the native library."""

from .config import SfiConfig
from .drafts import Costs, Drafter
from .schedule import Kind, Schedule
from .vocabulary import Vocabulary

__all__ = ["Costs", "Drafter", "Kind", "Schedule", "SfiConfig", "Vocabulary"]
