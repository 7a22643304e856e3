"""A model's source of guesses for any text: a second model, an EAGLE-3 head, or the head in its own file."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from sfi_gguf._llama_cpp import llama_cpp
from sfi_gguf.engine import guessers
from sfi_gguf.engine.config import ContextConfig, KvTypes, Rope
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.guessers import Guesser, Head, SmallModel
from sfi_gguf.errors import ModelError
from sfi_gguf.models import Header
from sfi_gguf.models.check import check_draft_model
from sfi_gguf.policy import SfiConfig
from sfi_gguf.policy.odds import Odds
from sfi_gguf.runtime import speculative
from sfi_gguf.runtime.weights import Weights

_log = logging.getLogger("sfi_gguf")

MODEL, OWN_HEAD, EAGLE = "draft-simple", "draft-mtp", "draft-eagle3"  # as upstream's --spec-type
_HEAD_COST = 0.2  # of a step, for a guess, until that is measured: a layer and the output matrix
_BUFFERS = 48 << 20  # bytes that a guesser takes beside its cache


@dataclass(frozen=True)
class DraftFile:
    """What is known before anything is loaded."""

    kind: str
    path: Path
    header: Header

    @classmethod
    def of(cls, path: Path, header: Header, given: Path | None) -> DraftFile | None:
        """The `given` one, or else the model's own head if it has one."""
        if given is None:
            return cls(OWN_HEAD, path, header) if header.drafts_for_itself else None
        found = check_draft_model(given, path, header)
        return cls(EAGLE if found.metadata["general.architecture"] == "eagle3" else MODEL, given, found)

    def count_bytes(self, n_replies: int) -> int:
        """Of RAM, for its weights and for so many replies at once."""
        header = self.header
        n_layers = header.key("nextn_predict_layers") if self.kind == OWN_HEAD else header.n_layers
        rows = guessers.SIZE * n_layers * 4 * (header.key("embedding_length") or 0)  # K and V in f16, at most
        return header.n_bytes * n_layers // max(header.n_layers, 1) + n_replies * (rows + _BUFFERS)


class DraftModel:
    """`cost` is that of a guess in single steps, from its size. `odds` last from reply to reply."""

    def __init__(self, file: DraftFile, target: Weights, config: ContextConfig, name: str) -> None:
        self.kind, self.odds, self._has_warned = file.kind, Odds(), False
        self._spare: Context | None = None  # a small model's last context, since fresh pages cost several guesses
        self._path, self.n_vocab = file.path, target.n_vocab
        self._weights = target if file.kind == OWN_HEAD else Weights(file.path)
        rope = config.rope if file.kind == OWN_HEAD else Rope()
        self._config = replace(config, sfi=SfiConfig(sparse=False, draft=0), rope=rope)
        self.cost = self._weights.work.weight_bytes / target.work.weight_bytes if file.kind == MODEL else _HEAD_COST
        if not speculative.shares_vocabulary(target.model, self._weights.model):
            self.close()
            raise ModelError(
                f"{file.path.name} has another vocabulary than {name}, so it cannot draft for it; "
                "give a smaller model of the same family"
            )

    @property
    def is_head(self) -> bool:
        return self.kind != MODEL

    def open(self, target: Context) -> Guesser:
        """Raises ModelError."""
        params = self._config.params(guessers.SIZE, KvTypes())
        params.swa_full = True  # so that any guess can be taken back
        if self.is_head:
            params.ctx_other, params.n_outputs_max = target.ctx, 0
        if self.kind == OWN_HEAD:
            params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
        own = self._spare or Context(self._weights.model, params, self._config.sfi, self._weights.piece)
        self._spare = None
        return Head(target, own, self.kind) if self.is_head else SmallModel(target, own, self.kind, self._keep)

    def _keep(self, own: Context | None) -> None:
        if self._spare:
            self._spare.close()
        if own:
            own.clear()
        self._spare = own

    def note_failure(self, error: ModelError) -> None:
        """A reply goes on without it. The user hears of that once."""
        _log.log(
            logging.DEBUG if self._has_warned else logging.WARNING, "%s made no drafts: %s", self._path.name, error
        )
        self._has_warned = True

    def close(self) -> None:
        self._keep(None)
        if self.kind != OWN_HEAD:
            self._weights.close()
