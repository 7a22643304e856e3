"""The one thread that uses a model. Its loop is `_schedule`, `_run`, `_hand_out`."""

from __future__ import annotations

import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from sfi_gguf.engine import runner
from sfi_gguf.engine.draft_model import DraftModel
from sfi_gguf.engine.memory import SHORT
from sfi_gguf.engine.pool import Pool
from sfi_gguf.engine.request import Admission, Request
from sfi_gguf.engine.sequence import Sequence
from sfi_gguf.errors import ModelError
from sfi_gguf.policy.config import MAX_DRAFT
from sfi_gguf.runtime import backend, host
from sfi_gguf.threads import check_process, start_daemon

T = TypeVar("T")

_log = logging.getLogger("sfi_gguf")


class Scheduler:
    """Runs up to `parallel` requests at once. Any thread may use its public methods. `on_close` is the last to run."""

    def __init__(self, pool: Pool, parallel: int, draft_model: DraftModel | None, on_close: Callable[[], None]) -> None:
        self._pool = pool
        self._parallel = parallel
        self._draft_model = draft_model
        self._on_close = on_close
        self._waiting: list[Sequence] = []  # the oldest first, in both
        self._running: list[Sequence] = []
        self._may_admit = False  # something has changed since the waiting were last looked at
        self._clock = 0.0  # the `served` of those who ran last
        self._entry = 0.0  # that of newcomers, who pay for earlier ones that ended in their first turn

        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._open: dict[Request, None] = {}
        self._lock = threading.RLock()  # a finalizer may come in while it is held
        self._is_closed = self._is_ending = False
        self._ended = threading.Event()  # `join` cannot be called again after Ctrl-C
        self._process = os.getpid()
        # A daemon, because Python waits for other threads before it runs the finalizer that ends this one.
        self._thread = start_daemon(self._serve, "sfi-gguf")

    def submit(self, request: Request) -> None:
        sequence = Sequence(request)
        with self._while_open():
            self._open[request] = None
            self.post(lambda: self._waiting.append(sequence))

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the model's thread, between two batches."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        with self._while_open():
            self.post(run)
        return future.result()

    def post(self, function: Callable[[], object]) -> None:
        """As `call`, but it does not wait, and does nothing once closed."""
        self._calls.put(function)

    def forget(self, marks: frozenset[str], staying: frozenset[str]) -> None:
        """`Pool.forget`, for a `call` or a `post`. It also keeps out the replies with these that have not ended."""
        for sequence in (*self._running, *self._waiting):
            sequence.forgotten |= marks
        self._pool.forget(marks, staying)

    def close(self) -> None:
        """Cancels all requests, and waits for the thread. Ctrl-C gives up a write to the prompt cache."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._is_closed = True
        for request in reversed(self._open.copy()):  # the last first, so that none is started meanwhile
            request.cancel()
        self.post(lambda: setattr(self, "_is_ending", True))
        if threading.current_thread() is self._thread:
            return
        self._pool.store.cancel.value |= isinstance(sys.exc_info()[1], KeyboardInterrupt)
        try:
            self._wait()
        except KeyboardInterrupt:
            self._pool.store.cancel.value = 1
            self._wait()
            raise

    # The loop.

    def _serve(self) -> None:
        with backend.logged():
            while self._running or self._waiting or not self._is_ending:
                try:
                    self._turn()
                except BaseException as error:  # such as MemoryError. Whose it is, nobody knows
                    self._fail_running(error)
            self._pool.slots.close()
            self._on_close()
        self._ended.set()

    def _turn(self) -> None:
        """A function of its own, so that a finished request does not keep its model alive while the next one waits."""
        was_busy, chosen = bool(self._running), self._schedule()
        self._run(chosen)
        self._hand_out(chosen)
        if not (self._running or self._waiting):  # a write takes seconds, in which no reply would go on
            self._pool.store_offered()
            if was_busy or chosen:
                host.give_back_freed_memory()

    def _schedule(self) -> list[Sequence]:
        """What runs next: one that reads a batch of its prompt, or all that write.

        Three take turns, and each gets the same time: the reading with the least left, the replies that are being
        written, and the oldest reading. A newcomer goes first.
        """
        self._take_calls()
        ready = self._keep_ready()
        readers = [each for each in ready if each.n_unread]
        writers = [each for each in ready if not each.n_unread]
        parties = [sorted(readers, key=lambda each: each.n_unread)[:1], writers, readers[:1]]

        def place(party: list[Sequence]) -> float:
            return max(min(each.served for each in party), self._clock)

        chosen = min(filter(None, parties), key=place, default=[])
        self._clock = place(chosen) if chosen else self._clock
        return chosen

    def _run(self, chosen: list[Sequence]) -> None:
        began = time.perf_counter()
        if chosen and chosen[0].n_unread:
            with self._failing_alone(chosen[0]):
                chosen[0].read()
            self._may_admit = True  # another may be waiting for these rows
        elif chosen:
            self._step(chosen)
        for sequence in chosen:
            sequence.served = self._clock + time.perf_counter() - began
            sequence.n_turns += 1

    def _hand_out(self, chosen: list[Sequence]) -> None:
        for sequence in chosen:
            if sequence in self._running:
                with self._failing_alone(sequence):
                    sequence.write()
                    if sequence.reason:
                        self._entry = sequence.served if sequence.n_turns == 1 else self._entry
                        self._finish(sequence)

    # Its parts.

    def _take_calls(self) -> None:
        """Waits for one if there is nothing else to do. Any that come meanwhile are for the next turn."""
        for _ in range(self._calls.qsize() or int(not (self._running or self._waiting))):
            self._may_admit = True
            try:
                self._calls.get()()
            except Exception:
                _log.exception("a background job failed")

    def _keep_ready(self) -> list[Sequence]:
        """The running ones that have the memory to go on. While any lacks it, nobody is admitted."""
        for sequence in [each for each in self._waiting if each.request.cancelled.value]:
            with self._failing_alone(sequence):
                sequence.reason = "cancelled"
                self._finish(sequence)
        ready = []
        for sequence in self._running.copy():
            with self._failing_alone(sequence):
                n_tokens = len(sequence.tokens) + 1
                if sequence.request.cancelled.value or n_tokens > self._pool.capacity.n_ctx:
                    sequence.reason = "cancelled" if sequence.request.cancelled.value else "context"
                    self._finish(sequence)
                elif n_tokens > sequence.slot.limit:
                    self._send_back(sequence, keeps_rows=True)
                elif self._pool.slots.extend(sequence.slot, n_tokens + MAX_DRAFT):
                    ready.append(sequence)
        if len(ready) == len(self._running):
            if self._may_admit or not self._running:
                self._may_admit = False
                self._admit_waiting()
            return self._running
        if not ready:  # they would wait for each other
            with self._failing_alone(youngest := self._running[-1]):
                if len(self._running) > 1:
                    self._send_back(youngest, keeps_rows=False)
                else:
                    self._cut_short(youngest, runner.failure())
        return ready

    def _admit_waiting(self) -> None:
        """In order. Behind one that waits for memory, short ones pass for as long as a long one is running anyway."""
        owners = [each.request.owner for each in self._running]
        lacks_memory = False
        for sequence in self._waiting.copy():
            request = sequence.request
            with self._failing_alone(sequence):
                if request.cancelled.value:
                    continue
                is_next = request.owner is None or not any(request.owner is owner for owner in owners)
                owners.append(request.owner)
                if is_next and not sequence.is_prepared:  # now, so that a bad request need not wait
                    sequence.job, sequence.is_prepared = request.prepare(), True
                if not is_next or len(self._running) >= self._parallel or self._pool.is_being_read(sequence.job):
                    continue
                is_long_running = not all(each.slot.is_short for each in self._running)
                if not lacks_memory or (is_long_running and len(sequence.job.prompt) < SHORT):
                    lacks_memory |= not self._admit(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        """False if it has to wait for memory."""
        request, job, began = sequence.request, sequence.job, time.perf_counter()
        nearest, n_nearest = self._pool.nearest(job)
        try:
            taken = self._pool.take(job, request.owner, sequence.submitted, request.cancelled)
        except ModelError as error:
            if not sequence.has_started:
                raise
            self._cut_short(sequence, error)
            return True
        if not taken:
            return False
        slot, prompt = taken
        slot.marks = request.marks()
        sequence.enter(slot, prompt, self._draft_model if job.max_tokens != 0 else None)
        self._waiting.remove(sequence)
        self._running.append(sequence)
        sequence.served = self._entry
        slot.busy = True
        if not sequence.has_started and request.claim():
            sequence.has_started, context = True, slot.context
            sparse, seconds = context.sparse_positions(len(prompt)), time.perf_counter() - began
            admission = Admission(prompt, len(context.tokens), sparse, nearest, n_nearest, seconds)
            sequence.watched = request.start(admission)
            context.watch(sequence.watched)
        return True

    def _step(self, writers: list[Sequence]) -> None:
        batches: dict[Sequence, runner.Batch] = {}
        for sequence in writers:
            with self._failing_alone(sequence):
                batches[sequence] = sequence.begin_step(len(writers))
        if not batches:
            return
        first, alone = next(iter(batches)), len(batches) == 1
        # A cancel stops the whole graph, and would leave a recurrent state half updated.
        may_stop = alone and not first.slot.context.is_recurrent
        runner.run(list(batches.values()), first.request.cancelled if may_stop else None)
        for sequence, batch in batches.items():
            with self._failing_alone(sequence):
                sequence.end_step(batch, alone=alone)

    def _finish(self, sequence: Sequence) -> None:
        assert sequence.reason
        request, has_run = sequence.request, self._remove(sequence)
        if sequence.has_started or request.claim():
            sequence.has_started = True
            request.finish(sequence.reason, sequence.stats)
        self._open.pop(request, None)
        if has_run:
            sequence.slot.marks = request.marks()
            if sequence.job.is_stored and sequence.forgotten.isdisjoint(sequence.slot.marks):
                is_paused = sequence.job.max_tokens == 0 and sequence.reason == "cancelled"  # for something urgent
                self._pool.offer(sequence.slot, "when dropped" if is_paused else "when idle")
            self._pool.slots.tidy()

    def _fail_running(self, error: BaseException) -> None:
        """Their caches go too, since a batch may have run that they know nothing of."""
        _log.log(logging.DEBUG if self._running else logging.ERROR, "a background job failed", exc_info=error)
        for sequence in self._running.copy():
            with self._failing_alone(sequence):
                raise error
            self._pool.slots.drop(sequence.slot)

    def _cut_short(self, sequence: Sequence, error: ModelError) -> None:
        _log.warning("the reply cannot go on: %s", error)
        sequence.reason = "context"
        self._finish(sequence)

    def _send_back(self, sequence: Sequence, *, keeps_rows: bool) -> None:
        """It is admitted again, before any other, with its reply so far as part of its prompt."""
        self._remove(sequence)
        self._waiting.insert(0, sequence)
        if not keeps_rows:
            self._pool.slots.drop(sequence.slot)

    def _remove(self, sequence: Sequence) -> bool:
        """Returns whether it was running."""
        self._may_admit = True
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        if sequence not in self._running:
            return False
        self._running.remove(sequence)
        sequence.slot.busy, sequence.slot.freed = False, time.perf_counter()
        sequence.leave()
        return True

    @contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            try:
                if self._remove(sequence) and isinstance(error, runner.DecodeError):
                    sequence.slot.context.recover()
                self._pool.slots.tidy()
            except Exception:
                _log.exception("a context could not be tidied up")
            if sequence.request not in self._open:  # its reader has the result already
                _log.error("a background job failed", exc_info=error)
            elif sequence.has_started or sequence.request.claim():
                sequence.request.fail(error)
            self._open.pop(sequence.request, None)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        check_process(self._process)
        with self._lock:
            if self._is_closed:
                raise ModelError("the model is closed; open it again")
            yield

    def _wait(self) -> None:
        while self._thread.is_alive() and not self._ended.wait(0.2):  # on Windows, Ctrl-C does not interrupt a wait
            pass
        self._thread.join()
