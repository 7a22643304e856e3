"""The models that requests may name, and which of them are in memory."""

from __future__ import annotations

import asyncio
import difflib
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sfi_gguf.chat.model import responder_of
from sfi_gguf.engine import runner
from sfi_gguf.engine.memory import counting_as_free
from sfi_gguf.engine.prompt_cache import PromptCache
from sfi_gguf.errors import SfiError
from sfi_gguf.runtime import backend, host
from sfi_gguf.server.errors import RETRY_AFTER, ApiError, client_gone, log, shutting_down
from sfi_gguf.server.offers import Offer, key_of
from sfi_gguf.server.service import Service
from sfi_gguf.server.settings import Settings
from sfi_gguf.threads import start_daemon, to_thread

KEEP_ALIVE = 1800.0  # seconds, for a model that is not on the command line
_POLL = 0.05  # seconds
_LISTED_FOR = 2.0  # seconds for which a look through the stores serves
_MOST_NAMED = 8


@dataclass(eq=False)
class Loaded:
    offer: Offer
    service: Service
    keep_alive: float  # seconds after its last request
    n_users: int = 0
    used: float = field(default_factory=time.monotonic)
    is_wanted_gone: bool = False  # another needs its memory, so it takes no more requests
    lacks_memory: bool = False  # its thread waits for another model to go

    @property
    def seconds_left(self) -> float:
        return self.keep_alive if self.n_users else self.used + self.keep_alive - time.monotonic()


class Models:
    """`chat` and `embedding` take the requests that name no model of `listed`. Any thread may use it.

    Each model plans its contexts as if it were alone. When it then needs the memory, idle ones are unloaded.
    """

    def __init__(
        self,
        settings: Settings,
        chat: Offer | None = None,
        embedding: Offer | None = None,
        listed: Callable[[], Sequence[Offer]] = list,
        cache: PromptCache | None = None,
    ) -> None:
        self.settings, self.chat, self.embedding = settings, chat, embedding
        self._list, self._cache = listed, cache
        self._listed: tuple[float, Sequence[Offer]] = (-math.inf, ())
        self._loaded: dict[str, Loaded] = {}
        self._changed = threading.Condition()  # guards `_loaded`
        self._unloading = threading.RLock()
        self._turn = asyncio.Lock()  # of the one request that is loading, or waiting for room
        self.n_waiting = 0
        self._free = host.ram().available  # with no model loaded
        self._is_closed = False
        self._timer = start_daemon(self._unload_expired, "sfi-gguf keep-alive")

    @property
    def n_parallel(self) -> int:
        return sum(each.service.model.parallel for each in self.loaded())

    def offers(self) -> list[Offer]:
        """Those of the command line first."""
        if time.monotonic() > self._listed[0] + _LISTED_FOR:
            self._listed = time.monotonic(), self._list()
        own = list({offer.name: offer for offer in (self.embedding, self.chat) if offer}.values())[::-1]
        return [*own, *(each for each in self._listed[1] if not any(map(each.is_same_as, own)))]

    def usable(self) -> list[Offer]:
        """Without those whose files are damaged."""
        return [each for each in self.offers() if each.name in self._loaded or each.is_sound]

    def context_of(self, offer: Offer) -> int:
        """Until it is loaded, the most that it can be."""
        if service := self.service_of(offer):
            return service.model.n_ctx
        return offer.n_ctx or offer.header().trained_length

    def loaded(self) -> list[Loaded]:
        """The last used first."""
        with self._changed:
            return sorted(self._loaded.values(), key=lambda each: -each.used)

    def service_of(self, offer: Offer) -> Service | None:
        return found.service if (found := self._loaded.get(offer.name)) else None

    def find(self, name: str | None, *, embeds: bool | None = False) -> Offer:
        """With `embeds` None, it may be of either kind."""
        default = self.embedding if embeds else self.chat
        if default and name in (None, "", default.name):
            return default
        offers = self.offers()
        every, key = [*offers, *self._listed[1]], key_of(name or "")
        named = [each for each in every if key_of(each.name) == key]
        if len(untagged := [each for each in offers if each.name.lower().partition(":")[0] == key]) == 1:
            named += untagged
        if not name:
            named = [each.offer for each in self.loaded() if each.offer.embeds == bool(embeds)]
        offer = next((each for each in offers if named and named[0].is_same_as(each)), None)
        if offer and (embeds in (None, offer.embeds) or offer is default):
            return offer
        if default and (embeds or not offer or offer is self.embedding):
            return default
        raise _not_found(name, offer, [each.name for each in offers if embeds in (None, each.embeds)], bool(embeds))

    def load(self, offer: Offer) -> Service:
        """At the start, before any request."""
        loaded = self._take_or_load(offer)
        assert loaded
        self.release(loaded)
        return loaded.service

    async def acquire(self, offer: Offer, is_gone: Callable[[], Awaitable[bool]]) -> Loaded:
        """It stays loaded until `release`. If there is no room, this waits for running replies to end."""
        if loaded := self._take(offer):
            return loaded
        if self.n_waiting > self.settings.queue:
            message = "Too many requests are waiting for a model. Try again later, or start with a larger --queue."
            raise ApiError(429, "queue_full", message, headers=RETRY_AFTER)
        self.n_waiting += 1
        try:
            async with self._turn:
                try:
                    while not await is_gone():
                        if loaded := await to_thread(self._take_or_load, offer):
                            return loaded
                        await asyncio.sleep(_POLL)
                    raise client_gone()
                except SfiError as error:
                    message = f"{offer.name} cannot be loaded: {error}"
                    raise ApiError(500, "model_error", message, cause=message) from None
                finally:
                    for each in self.loaded():
                        each.is_wanted_gone = False
        finally:
            self.n_waiting -= 1

    def release(self, loaded: Loaded, keep_alive: float | None = None) -> None:
        with self._changed:
            loaded.n_users, loaded.used = loaded.n_users - 1, time.monotonic()
            loaded.keep_alive = keep_alive if keep_alive is not None and loaded.keep_alive else loaded.keep_alive
            self._changed.notify()

    def unload(self, offer: Offer) -> None:
        """Now, or after its last running reply."""
        with self._changed:
            if loaded := self._loaded.get(offer.name):
                loaded.keep_alive = 0
        self._unload_first(lambda each: each is loaded)

    def forget(self, marks: frozenset[str], *, staying: frozenset[str]) -> None:
        """Takes texts out of the prompt cache, but for those that are `staying`."""
        for loaded in self.loaded():
            with suppress(SfiError):  # it has just been unloaded
                loaded.service.forget(marks, staying=staying)
        with self._unloading:  # a model stores its prompts as it goes
            if self._cache:
                self._cache.forget(marks - staying)

    def refuse_more(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def close(self) -> None:
        self.refuse_more()
        with self._changed:
            every, self._loaded = list(self._loaded.values()), {}
        for loaded in every:
            loaded.offer.close(loaded.service.model)
        self._timer.join()

    def _keep_alive(self, offer: Offer) -> float:
        usual = math.inf if offer in (self.chat, self.embedding) else KEEP_ALIVE
        return usual if self.settings.keep_alive is None else self.settings.keep_alive

    def _take(self, offer: Offer) -> Loaded | None:
        with self._changed:
            if self._is_closed:
                raise shutting_down()
            if (loaded := self._loaded.get(offer.name)) and not loaded.is_wanted_gone:
                loaded.n_users += 1
                return loaded
        return None

    def _take_or_load(self, offer: Offer) -> Loaded | None:
        """None while it has to wait for room."""
        if loaded := self._take(offer):
            return loaded
        if offer.name in self._loaded:  # it is about to go
            return None
        n_bytes = offer.least_bytes()  # a model that cannot be loaded fails here, and unloads nothing
        with self._unloading:
            while in_way := self._in_way(offer, n_bytes):
                if not self._unload_first(in_way.__contains__):
                    self._by_need(in_way)[0].is_wanted_gone = True
                    return None
        if not self.loaded():
            self._free = host.ram().available
        try:
            with counting_as_free(max(min(self._free - host.ram().available, _bytes_of(self._rivals(offer))), 0)):
                service = Service(offer.name, offer.open(), offer.settings(self.settings))
        except SfiError as error:
            if backend.NO_MEMORY in str(error) and self._unload_first(self._rivals(offer).__contains__):
                return None
            raise
        loaded = Loaded(offer, service, self._keep_alive(offer), n_users=1)
        responder_of(service.model).pool.slots.before_taking = partial(self._make_room, loaded)
        with self._changed:
            if not self._is_closed:
                self._loaded[offer.name] = loaded
                log.info("loaded %s, with a context of %s tokens", offer.name, f"{service.model.n_ctx:,}")
                return loaded
        offer.close(service.model)
        raise shutting_down()

    def _rivals(self, offer: Offer) -> list[Loaded]:
        """Those that may be unloaded for it. The two of the command line are meant to run side by side."""
        spared = own if offer in (own := (self.chat, self.embedding)) else ()
        return [each for each in self.loaded() if each.offer.name != offer.name and each.offer not in spared]

    def _in_way(self, offer: Offer, n_bytes: int) -> list[Loaded]:
        """A model plans for all of a GPU's own memory."""
        rivals = self._rivals(offer)
        on_gpu = [each for each in rivals if each.service.has_own_gpu and not offer.embeds]
        return on_gpu or (rivals if self._spare(self.loaded()) < n_bytes else [])

    def _spare(self, every: list[Loaded]) -> int:
        """The system counts mapped weights as free, and we do not know what other programs have taken since."""
        room = min(self._free - _bytes_of(every), host.ram().available) - self._free // 8
        return min(room, host.free_addresses())

    def _make_room(self, own: Loaded, n_bytes: int) -> None:
        """On that model's thread, before its contexts take more. Where they cannot, it waits for other replies."""
        try:
            while (rivals := self._rivals(own.offer)) and self._spare(self.loaded()) < n_bytes:
                if not own.n_users or self._is_closed:  # whoever closes it waits for this thread
                    return
                if not self._unloading.acquire(timeout=_POLL):
                    continue
                try:
                    if self._unload_first(rivals.__contains__):
                        continue
                finally:
                    self._unloading.release()
                if min(host.ram().available, host.free_addresses()) >= n_bytes:
                    return
                if all(each.lacks_memory for each in rivals):
                    raise runner.failure()
                own.lacks_memory = self._by_need(rivals)[0].is_wanted_gone = True
                time.sleep(_POLL)
        finally:
            for each in self.loaded() if own.lacks_memory else ():
                each.is_wanted_gone = False
            own.lacks_memory = False

    def _by_need(self, some: list[Loaded]) -> list[Loaded]:
        """The first to go first: the longest unused, but not those of the command line."""
        return sorted(some, key=lambda each: (each.offer in (self.chat, self.embedding), each.used))

    def _unload_first(self, may_go: Callable[[Loaded], bool]) -> bool:
        """Of the idle ones. Closing stores its long prompts."""
        with self._unloading:
            with self._changed:
                idle = [each for each in self._loaded.values() if not each.n_users and may_go(each)]
                if not idle:
                    return False
                del self._loaded[(loaded := self._by_need(idle)[0]).offer.name]
            loaded.offer.close(loaded.service.model)
        host.give_back_freed_memory()
        log.info("unloaded %s", loaded.offer.name)
        return True

    def _unload_expired(self) -> None:
        while not self._is_closed:
            self._unload_first(lambda each: each.seconds_left <= 0)
            with self._changed:
                soonest = min((each.seconds_left for each in self._loaded.values() if not each.n_users), default=3600)
                if not self._is_closed:
                    self._changed.wait(min(max(soonest, 0), 3600))


def _bytes_of(every: list[Loaded]) -> int:
    return sum(each.service.count_bytes() for each in every)


def _not_found(name: str | None, offer: Offer | None, names: list[str], embeds: bool) -> ApiError:
    nearest = difflib.get_close_matches((name or "")[:200], names, _MOST_NAMED, cutoff=0)
    kind = "embedding model" if embeds else "model"
    way_out = f"There is no {kind} on this machine; get one with `sfi-gguf pull`."
    way_out = f"Name one of {', '.join(nearest)}{', ...' * (len(names) > _MOST_NAMED)}." if names else way_out
    if offer and not embeds:
        return ApiError(400, "invalid_value", f"{offer.name} is an embedding model. {way_out}", param="model")
    if embeds and (offer or not names):
        message = f"Start the server with --embedding-model to get embeddings. {way_out}"
        return ApiError(400, "no_embedding_model", message)
    problem = f"There is no {kind} {name!r:.100}." if name else f"The request names no {kind}."
    return ApiError(404, "model_not_found", f"{problem} {way_out}", param="model", cause=f"There is no such {kind}.")
