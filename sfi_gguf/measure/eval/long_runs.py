"""The tasks in which steps write much of the cache: a long chain of thought, an agent's chat, and a given reply."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sfi_gguf.chat.prompt.template import Template
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.kv_file import fingerprint
from sfi_gguf.engine.memory import Shape
from sfi_gguf.engine.notes import Notes
from sfi_gguf.engine.slots import Slot
from sfi_gguf.errors import InputError
from sfi_gguf.measure.eval import agent, agent_script, problems, reasoning, tasks, thinking
from sfi_gguf.measure.eval.drift import Drift
from sfi_gguf.measure.eval.feeder import SCORED_BATCH, Feeder
from sfi_gguf.measure.eval.policies import DENSE, Policy
from sfi_gguf.measure.eval.run import Evaluation, report, store_in
from sfi_gguf.measure.eval.scorecard import Scorecard
from sfi_gguf.measure.eval.trials import LONG_PROMPT
from sfi_gguf.measure.eval.turns import Turns
from sfi_gguf.measure.loading import check_memory, open_context, warn_if_paged
from sfi_gguf.models import check_model
from sfi_gguf.models.advice import advice_for
from sfi_gguf.policy import SfiConfig
from sfi_gguf.runtime import backend
from sfi_gguf.runtime.weights import Weights

GIVEN_REPLY = "given-reply"
_log = logging.getLogger("sfi_gguf")
_TOGETHER = 4  # traces that are written at once, if memory allows


def run(model: Path, prose: str, evaluation: Evaluation, progress: Callable[[str, float], None]) -> dict[str, Any]:
    """As `run.run`."""
    card, complete = Scorecard(), False
    try:
        for task in evaluation.tasks:
            with backend.logged(), ExitStack() as stack:
                session = _Session(model, evaluation, stack, card, progress)
                session.label = task
                {reasoning.TASK: session.reason, agent.TASK: session.act, GIVEN_REPLY: session.follow}[task](prose)
        complete = True
    except (KeyboardInterrupt, InputError) as error:
        if not card.results():
            raise
        if isinstance(error, InputError):
            _log.warning("%s did not run: %s", task, error)
    return report(model, evaluation, card, complete=complete)


class _Session:
    """One task. It plans with the vocabulary alone, and loads the weights once it knows its contexts."""

    def __init__(
        self,
        model: Path,
        evaluation: Evaluation,
        stack: ExitStack,
        card: Scorecard,
        progress: Callable[[str, float], None],
    ) -> None:
        self._model, self._evaluation, self._stack, self._card = model, evaluation, stack, card
        self._progress = progress
        self.label, self._done, self._total = "", 0, 1
        self._vocabulary = stack.enter_context(closing(Weights(model, vocab_only=True)))
        self._template = stack.enter_context(closing(Template(self._vocabulary)))
        self._seeds = [evaluation.seed * 1000 + index for index in range(evaluation.documents)]
        self._policies = evaluation.policies
        # Prompts are short beside the replies, so all read them densely, and share that reading.
        self._steps_only = [replace(each, config=replace(each.config, sparse_reading=False)) for each in self._policies]
        self._kv_types = list(dict.fromkeys(policy.kv_type for policy in [DENSE, *self._policies]))

    def reason(self, _: str) -> None:
        depth, posed, closing_words = self._evaluation.depth, [], ""
        limit = self._evaluation.reply or 2 * depth
        for index, seed in enumerate(self._seeds):
            problem = problems.make(index, n_tokens=depth, seed=self._evaluation.seed)
            prompt = self._template.render([{"role": "user", "content": problem.text}], {"reasoning": True})
            options: Any = {**advice_for(check_model(self._model)).with_reasoning, "seed": seed % 2**31}
            posed.append(reasoning.Posed(problem, prompt.tokens, options, limit=limit))
            closing_words = prompt.form.closing
        n_ctx = max(len(each.prompt) + each.limit for each in posed) + reasoning.FORK_ROOM + thinking.ROOM
        weights, feeders = self._open(n_ctx, self._kv_types, most_each=1 + _TOGETHER, least_each=2)
        crowds = {
            name: thinking.Thinking(weights, each[1:], closing_words, self._count)
            for name, each in zip(self._kv_types, feeders, strict=True)
        }
        mains = {name: each[0] for name, each in zip(self._kv_types, feeders, strict=True)}
        trials = reasoning.Reasoning(posed, crowds, mains, self._card)
        n_forked = self._evaluation.cases * reasoning.FORK_REACH // 2
        self._total = len(posed) * (1 + len(self._policies)) * (2 * depth + n_forked)
        trials.write_dense(Notes(self._evaluation.cache), fingerprint(self._model))
        trials.follow(self._steps_only, min(depth, limit), self._evaluation.cases)
        for policy in self._steps_only if self._evaluation.cases else ():
            trials.write(policy)

    def act(self, _: str) -> None:
        scripts = [agent_script.chat(count=self._length, depth=self._evaluation.depth, seed=s) for s in self._seeds]
        chats = [agent.turns(self._vocabulary, self._template, script) for script in scripts]
        n_ctx = max(len(turn.prompt + turn.reply) for chat in chats for turn in chat) + agent.ROOM + 1
        everyone: list[Policy] = [DENSE, *self._policies]
        weights, feeders = self._open(n_ctx, [policy.kv_type for policy in everyone])
        self._total = len(chats) * len(everyone) * n_ctx * 5 // 4
        for chat in chats:
            agent.compare(weights, dict(zip(everyone, (each[0] for each in feeders), strict=True)), chat, self._card)

    def follow(self, prose: str) -> None:
        """A sampled reply may loop, and a loop has next to no KL under any policy. Prose does not."""
        depth, prompt = self._evaluation.depth, Turns(self._vocabulary).first(LONG_PROMPT)
        texts = [tasks.given_reply(prose, count=self._length, tokens=depth, seed=seed) for seed in self._seeds]
        replies = [self._vocabulary.tokenize(text, special=False) for text in texts]
        _, opened = self._open(len(prompt) + max(map(len, replies)), self._kv_types)
        feeders = {name: each[0] for name, each in zip(self._kv_types, opened, strict=True)}
        self._total = len(replies) * (1 + len(self._policies)) * depth
        for reply in replies:
            drift = Drift(feeders[DENSE.kv_type], prompt, reply, depth)
            for policy in self._steps_only:
                drift.begin(feeders[policy.kv_type], policy)
                drift.finish(feeders[policy.kv_type], self._card, GIVEN_REPLY, policy)

    def _length(self, text: str) -> int:
        return len(self._vocabulary.tokenize(text, special=False))

    def _count(self, n_tokens: int) -> None:
        self._done += n_tokens
        self._progress(self.label, min(self._done / self._total, 0.99))

    def _open(
        self, n_ctx: int, kv_types: list[str], *, most_each: int = 1, least_each: int = 1
    ) -> tuple[Weights, list[list[Feeder]]]:
        """For each type, as many contexts as fit."""
        model, evaluation, enter = self._model, self._evaluation, self._stack.enter_context
        if n_ctx > (trained := check_model(model).trained_length):
            most = evaluation.depth * trained // n_ctx // 100 * 100
            raise InputError(f"the model was trained on {trained:,} tokens; use --depth {most} or less")
        selected = max(policy.config.selected(n_ctx) for policy in self._policies)
        config = ContextConfig(
            sfi=SfiConfig(min_selected=selected, max_selected=selected),
            n_threads=evaluation.threads,
            n_outputs=SCORED_BATCH,
            on_gpu=evaluation.gpu_layers != 0,
        )
        for n_each in range(most_each, least_each - 1, -1):
            try:
                paged = check_memory(model, config, n_ctx, kv_types * n_each, n_gpu_layers=evaluation.gpu_layers)
                break
            except InputError:
                if n_each == least_each:
                    raise
        warn_if_paged(paged)
        weights = enter(closing(Weights(model, n_gpu_layers=evaluation.gpu_layers, paged=paged)))
        store = store_in(evaluation.cache or Path(enter(TemporaryDirectory())), model, config, n_ctx, is_sparse=False)

        def feeder(name: str) -> Feeder:
            context = enter(closing(open_context(weights, config, n_ctx, name)))
            return Feeder(Slot(context, Shape(n_ctx, KvTypes(name, name)), None), self._count, store)

        return weights, [[feeder(name) for _ in range(n_each)] for name in kv_types]
