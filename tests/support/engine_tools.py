"""Looks inside a running model: its logits, its selection, and the tensors that each SFI op really saw."""

import ctypes
import weakref
from ctypes import c_bool, c_char, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, replace

import gguf
import numpy as np
import reference
import tiny_models
from kernel_runner import FAST, SLOW, Step

import sfi_gguf
from sfi_gguf import SfiConfig
from sfi_gguf.engine.config import ContextConfig, KvTypes
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.memory import Shape
from sfi_gguf.engine.slots import Slot
from sfi_gguf.measure.eval.feeder import SCORED_BATCH, Feeder
from sfi_gguf.runtime import native
from sfi_gguf.runtime.weights import Weights

# Small enough that a tiny model's 200 tokens outgrow the budget.
SMALL = SfiConfig(recent=16, min_selected=24, max_selected=24, echo=12, min_span=4, max_span=9, scout=0)
SCOUTING = replace(SMALL, scout=16)
TOLERANCE = 2e-3  # of the op's output, against the largest value
COMPUTE = 16  # the flag of a ggml node that is not skipped


def load(path, cls=None, **options):
    options = {"n_ctx": 512, "n_threads": 2, "n_threads_batch": 2, "verbose": False, "seed": 1, **options}
    return (cls or sfi_gguf.Llama)(path, **options)


def open_feeder(path, sfi=SMALL, *, size=512, on_tokens=id, n_gpu_layers=0, **params):
    """An evaluation's feeder, with its `weights`. `params` are set in llama_context_params."""
    weights = Weights(path, n_gpu_layers=n_gpu_layers)
    given = ContextConfig(sfi=sfi, n_threads=2, n_outputs=SCORED_BATCH).params(size, KvTypes())
    for name, value in params.items():
        setattr(given, name, value)
    context = Context(weights.model, given, sfi, weights.piece)
    feeder = Feeder(Slot(context, Shape(size, KvTypes()), None), on_tokens)
    feeder.weights = weights
    weakref.finalize(feeder, lambda: (context.close(), weights.close()))
    return feeder


def random_tokens(n, seed=0):
    """Words and marks, so that there are boundaries and repeats."""
    return np.random.default_rng(seed).integers(3 + 256, tiny_models.N_VOCAB, n).tolist()


def logits(llm):
    return np.ctypeslib.as_array(sfi_gguf.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).copy()


def step(llm, token):
    """Feeds one token, and returns the kind of step that the op ran."""
    before = llm.sfi_stats
    llm.eval([token])
    taken = llm.sfi_stats - before
    assert taken.fast_steps + taken.slow_steps + taken.dense_steps == 1
    return "fast" if taken.fast_steps else "slow" if taken.slow_steps else "dense"


def run(llm, tokens, n_prompt):
    llm.eval(tokens[:n_prompt])
    rows = [logits(llm)]
    for token in tokens[n_prompt:]:
        llm.eval([token])
        rows.append(logits(llm))
    return np.array(rows)


class _Tensor(ctypes.Structure):
    """The start of ggml_tensor."""


_Tensor._fields_ = (
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", ctypes.POINTER(_Tensor) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
)


def _values(pointer):
    """[ne2][ne1][ne0] in float64, or None."""
    if not pointer:
        return None
    t = pointer.contents
    kind = gguf.GGMLQuantizationType(t.type)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    shape, strides = (t.ne[2], t.ne[1], t.ne[0] // block * size), (t.nb[2], t.nb[1], 1)
    memory = (c_char * (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))).from_address(
        t.data
    )
    return gguf.quants.dequantize(np.ndarray(shape, np.uint8, memory, strides=strides).copy(), kind).astype(np.float64)


@dataclass
class Call:
    """One run of the op."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    mask: np.ndarray | None
    sinks: np.ndarray | None
    step: Step | None
    layer: int | None
    scale: float
    softcap: float
    out: np.ndarray


class Watched(sfi_gguf.Llama):
    """Records each run of the op, through ggml's evaluation callback."""

    def _init_from_model(self, model, params):
        base = ctypes.CDLL(str(next(sfi_gguf.llama_cpp._base_path.glob("*sfi-ggml-base.*"))))
        self._op_name = ctypes.CFUNCTYPE(ctypes.c_char_p, c_int)(("ggml_op_name", base))
        self.calls = []
        self._callback = ctypes.CFUNCTYPE(c_bool, ctypes.POINTER(_Tensor), c_bool, c_void_p)(self._on_node)
        params.cb_eval = ctypes.cast(self._callback, type(params.cb_eval))
        return super()._init_from_model(model, params)

    def _on_node(self, pointer, ask, _):
        node = pointer.contents
        if ask:
            return self._op_name(node.op) == b"SFI_ATTN" and bool(node.flags & COMPUTE)
        q, k, v, mask, sinks = map(_values, node.src[:5])
        step = Step.from_buffer_copy(Step.from_address(node.src[5].contents.data)) if node.src[5] else None
        layer = int(node.src[6].contents.name.rpartition(b"_l")[2]) if step else None
        scale, softcap = np.frombuffer(node.op_params, np.float32)[10:12]
        out = _values(pointer)[..., : q.shape[1] * v.shape[2]]  # a GPU's scratch follows
        out = out.reshape(len(q), q.shape[1], -1)
        self.calls.append(Call(q, k, v, mask, sinks, step, layer, float(scale), float(softcap), out))
        return True

    def selected(self, layer, n_head_kv):
        buffer = (c_int32 * self.n_ctx())()
        return np.array([buffer[: native.get_selected(self.ctx, layer, head, buffer)] for head in range(n_head_kv)])

    def scouted(self, layer, n_head_kv):
        """Each KV head's rows, and the layer's bar."""
        buffer, bar = (c_int32 * self.n_ctx())(), ctypes.c_float()
        rows = [buffer[: native.get_scouted(self.ctx, layer, head, buffer, bar)] for head in range(n_head_kv)]
        return rows, bar.value

    def check_calls(self):
        """Every recorded run equals dense attention on the live cache, masked to the rows that it claims to read.

        A fast step reads packed copies and codes, so this fails if one of them is stale.
        """
        calls, self.calls = self.calls, []
        assert calls
        for call in calls:
            if call.mask is not None:
                visible = call.mask[0] == 0
            elif call.step.kind == FAST:
                s = call.step
                selected = self.selected(call.layer, call.k.shape[1])
                visible = reference.fast_step_rows(
                    s.n_rows, s.selector.n_sink, s.recent_start, selected, s.echo[: s.n_echo]
                )
            else:
                visible = np.ones((1, call.step.n_rows), bool)
            if call.mask is None:
                assert call.step.n_rows == self.n_tokens
            n = visible.shape[-1]
            sinks = None if call.sinks is None else call.sinks.ravel()
            options = {"scale": call.scale, "softcap": call.softcap, "sinks": sinks}
            if call.mask is None and call.step.kind == FAST and call.step.selector.n_scout:
                expected = self._check_scout(call, visible[0], options)
            else:
                expected = reference.attention(call.q, call.k[:n], call.v[:n], visible, **options)
            np.testing.assert_allclose(call.out, expected, rtol=0, atol=TOLERANCE * np.abs(call.v[:n]).max())
        return calls

    def _check_scout(self, call, held, options):
        """Returns the output that is due."""
        step, found = call.step, np.zeros_like(held)
        of_heads, bar = self.scouted(call.layer, len(held))
        for head, rows in enumerate(of_heads):
            found[head, rows] = True
        k, v = call.k[: step.n_rows], call.v[: step.n_rows]
        coded = [each[: step.recent_start + step.selector.n_recent + 1] for each in (k, v)]
        rough = self.sfi_stats.kernel != "cuda"
        for nudge in (0, -5e-7, 5e-7):
            scout = reference.Scout(
                call.q[0], k, v, coded, step.recent_start, held, rough=rough, nudge=nudge, **options
            )
            if np.abs((due := scout.output(found, bar)) - call.out[0]).max() <= TOLERANCE * np.abs(v).max():
                break
        scout.assert_found(found, bar)
        return due[None]

    def check_selection(self, call, queries):
        s = call.step
        assert s.kind == SLOW
        keys = call.k[s.selector.n_sink : s.recent_start]
        x = reference.logits(queries, keys, call.scale, call.softcap)
        z = reference.scores(x, keys, refine=s.selector.refine, look_ahead=s.selector.look_ahead)
        rows = self.selected(call.layer, keys.shape[1]) - s.selector.n_sink
        reference.assert_best(rows, z, s.selector.n_selected, 1e-3)
