"""Looks inside the portable form of the op, on any back end. With SFI_TEST_VULKAN set, tests run it on that GPU."""

import ctypes
import itertools
import math
import os
import re
from collections import Counter
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import gguf
import numpy as np
import reference
from engine_tools import COMPUTE, Watched, _Tensor, load
from kernel_runner import FAST, SLOW, Step
from reference import SPAN

import sfi_gguf
from sfi_gguf.policy import Kind
from sfi_gguf.runtime import native

ON_VULKAN = bool(os.environ.get("SFI_TEST_VULKAN"))

_base = ctypes.CDLL(str(next(sfi_gguf.llama_cpp._base_path.glob("*sfi-ggml-base.*"))))
_op_name = ctypes.CFUNCTYPE(c_char_p, c_int)(("ggml_op_name", _base))
_buffer_name = ctypes.CFUNCTYPE(c_char_p, c_void_p)(("ggml_backend_buffer_name", _base))
_is_host = ctypes.CFUNCTYPE(c_bool, c_void_p)(("ggml_backend_buffer_is_host", _base))
n_bytes = ctypes.CFUNCTYPE(c_size_t, c_void_p)(("ggml_nbytes", _base))
_get = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t, c_size_t)(("ggml_backend_tensor_get", _base))
_KV_NAME = re.compile(rb"(cache_[kv]|sfi_codes)_l\d+")
_VIEWS = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"}


def values(pointer):
    """[ne3][ne2][ne1][ne0], from wherever the tensor is."""
    t, data = pointer.contents, np.empty(n_bytes(pointer), np.uint8)
    _get(pointer, data.ctypes.data, 0, len(data))
    kind = gguf.GGMLQuantizationType(t.type)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    shape, strides = (*t.ne[:0:-1], t.ne[0] // block * size), (*t.nb[:0:-1], 1)
    rows = np.ndarray(shape, np.uint8, data, strides=strides).copy()
    return rows.view(np.int32) if kind.name == "I32" else gguf.quants.dequantize(rows, kind).astype(np.float64)


def base_of(pointer):
    """The tensor whose memory it views."""
    return _Tensor.from_address(pointer.contents.view_src) if pointer.contents.view_src else pointer.contents


class Traced(sfi_gguf.Llama):
    """Calls `on_node` for each node that computes, before it runs, and `after_node` if that returned True."""

    def _init_from_model(self, model, params):
        self._callback = ctypes.CFUNCTYPE(c_bool, ctypes.POINTER(_Tensor), c_bool, c_void_p)(self._hear)
        params.cb_eval = ctypes.cast(self._callback, type(params.cb_eval))
        return super()._init_from_model(model, params)

    def _hear(self, pointer, ask, _):
        node = pointer.contents
        op = _op_name(node.op).decode()
        if not ask:
            self.after_node(pointer)
            return True
        return op not in _VIEWS and bool(node.flags & COMPUTE) and all(node.ne) and bool(self.on_node(op, node))


@dataclass
class Attention:
    """One run of flash attention for one token, for some or all of the KV heads."""

    layer: tuple[bytes, int]  # its cache, and how many layers before it share that
    q: np.ndarray  # [1][heads][d]
    k: np.ndarray  # [rows][KV heads][d]
    v: np.ndarray
    visible: np.ndarray  # [KV heads][rows]
    own: np.ndarray | None  # [KV heads][n]: the list's rows from its end back. None if it has no list.
    options: dict
    out: np.ndarray


class WatchedPortable(Traced):
    """Holds each step to the reference on the live cache. `on_host` counts the ops that ran there."""

    selected = Watched.selected
    slack = 0.1  # nats by which the rounding of codes may misplace a span

    def __init__(self, *arguments, **options):
        self.calls, self.on_host, self._slow_queries, self._heads_seen = [], Counter(), {}, Counter()
        super().__init__(*arguments, **options)

    def on_node(self, op, node):
        if op == "GET_ROWS" and b"token_embd" in node.src[0].contents.name:
            self._heads_seen.clear()
        if not _buffer_name(node.buffer).startswith(b"Vulkan0"):
            self.on_host[op] += 1
        return op == "FLASH_ATTN_EXT" and node.src[0].contents.ne[1] == 1

    def after_node(self, pointer):
        node = pointer.contents
        q, k, v, mask = map(values, node.src[:4])
        cache = base_of(node.src[1])
        n_head_kv = cache.ne[0] // k.shape[-1]
        if node.src[5]:
            ids = values(node.src[5])[0, 0]
            heads = ids[:, -1] % n_head_kv
            assert (ids[mask[:, 0, 0] == 0] % n_head_kv == np.repeat(heads, (mask[:, 0, 0] == 0).sum(1))).all()
            k, v = (x.reshape(-1, n_head_kv, x.shape[-1])[:, heads] for x in (k, v))
            listed = [rows[is_live] for rows, is_live in zip(ids // n_head_kv, mask[:, 0, 0] == 0, strict=True)]
            visible = np.array([np.bincount(rows, minlength=len(k)) for rows in listed])
            assert visible.max() == 1, "a row counts twice"
            own = ids[:, ::-1] // n_head_kv
        else:
            heads, own = np.arange(n_head_kv), None
            k, v = (x[0].transpose(1, 0, 2) for x in (k, v))
            visible = np.tile(mask[0, 0, 0] == 0, (n_head_kv, 1))
        scale, _, softcap = map(float, np.frombuffer(node.op_params, np.float32)[:3])
        options = {"scale": scale, "softcap": softcap, "sinks": values(node.src[4]).ravel() if node.src[4] else None}
        layer = cache.name, self._heads_seen[cache.name] // n_head_kv
        self._heads_seen[cache.name] += len(heads)
        q, out = q.reshape(1, -1, q.shape[-1]), values(pointer).reshape(1, -1, v.shape[-1])
        self.calls.append((heads, Attention(layer, q, k, v, visible.astype(bool), own, options, out)))

    def last_step(self):
        native.get_step(self.ctx, ctypes.byref(step := Step()))
        return step

    def check_calls(self):
        """Checks the last step, and returns the number of KV heads that took a list of rows in it."""
        calls, self.calls, step = self.calls, [], self.last_step()
        # Upstream rounds the query for quantized keys, and Vulkan sums in f16.
        quantized = self.context_params.type_k != sfi_gguf.GGML_TYPE_F16
        for heads, call in calls:
            expected = reference.attention(call.q, call.k, call.v, call.visible[None], **call.options)
            tolerance = (2e-2 if quantized else 5e-3 if ON_VULKAN else 2e-3) * np.abs(call.v[: step.n_rows]).max()
            np.testing.assert_allclose(call.out, expected, rtol=0, atol=tolerance)
            if step.kind == SLOW:
                self._slow_queries[call.layer] = call.q.reshape(len(heads), -1, call.q.shape[-1])
            if call.own is not None:
                assert (step.kind, step.n_rows) == (FAST, self.n_tokens)
                self._check_spans(call, step) if step.selector.n_scout else self._check_selected(call, step, heads)
        return sum(len(heads) for heads, call in calls if call.own is not None)

    def _check_selected(self, call, step, heads):
        s, selected = step.selector, call.own[:, : step.n_held]
        expected = reference.fast_step_rows(
            step.n_rows, s.n_sink, step.recent_start, selected, step.echo[: step.n_echo]
        )
        np.testing.assert_array_equal(call.visible[:, : step.n_rows], expected[0])
        assert not call.visible[:, step.n_rows :].any()
        if s.n_pool == 0:  # otherwise it heard queries that are not known here
            keys, q = call.k[s.n_sink : step.recent_start], self._slow_queries[call.layer][heads]
            x = reference.logits(q.reshape(1, -1, q.shape[-1]), keys, call.options["scale"], call.options["softcap"])
            z = reference.scores(x, keys, refine=s.refine, look_ahead=s.look_ahead)
            reference.assert_best(selected - s.n_sink, z, s.n_selected, 0.1)

    def _check_spans(self, call, step):
        s = step.selector
        first, end = -(-s.n_sink // SPAN), step.recent_start // SPAN
        assert call.visible[:, : first * SPAN].all()
        assert call.visible[:, end * SPAN : step.n_rows].all()
        assert not call.visible[:, step.n_rows :].any()

        spans = call.visible[:, first * SPAN : end * SPAN].reshape(len(call.visible), -1, SPAN)
        assert (spans.all(2) == spans.any(2)).all()
        echo = [row // SPAN - first for row in step.echo[: step.n_echo] if first <= row // SPAN < end]
        grades = reference.span_grades(call.q, call.k[first * SPAN : end * SPAN], echo, scale=call.options["scale"])
        n = min(-(-(s.n_selected + min(4 * s.n_scout, 1280 + end - first)) // SPAN), end - first)
        reference.assert_best(
            np.array([np.flatnonzero(found) for found in spans.all(2)]), np.log(grades), n, self.slack
        )


class Counted(Traced):
    """Counts ops, and the bytes that they read of caches and codes. Flash attention skips the rows under its mask."""

    n_ops = n_bytes = 0

    def on_node(self, op, node):
        self.n_ops += 1
        if op not in ("FLASH_ATTN_EXT", "SET_ROWS"):
            sources = [source for source in node.src if source and _KV_NAME.fullmatch(base_of(source).name)]
            self.n_bytes += sum(map(_dense_bytes, sources))
        return op == "FLASH_ATTN_EXT"

    def after_node(self, pointer):
        k, v, mask = pointer.contents.src[1:4]
        self.n_bytes += int((values(mask) == 0).sum()) * (_dense_bytes(k) + _dense_bytes(v)) // k.contents.ne[1]


def _dense_bytes(pointer):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(pointer.contents.type)]
    return math.prod(pointer.contents.ne) // block * size


def count_steps(path, config, n_rows, **options):
    """{the kind of step: (ops, bytes)} in a cache of random rows. A reply's first slow step does more than the rest."""
    config = config and replace(config, scout=int(config.scout), min_span=3, max_span=3)
    llm = load(path, Counted, sfi=config, n_ctx=n_rows, n_batch=8, flash_attn=True, **options)
    llm.n_tokens = n_rows - 8
    assert native.fill_cache(llm.ctx, llm.n_tokens)
    llm.input_ids[: llm.n_tokens] = np.random.default_rng(0).integers(300, 380, llm.n_tokens)
    counts = {}
    for name in ("first slow", "fast", "fast", "slow") if config else ("dense",):
        llm.n_ops = llm.n_bytes = 0
        llm.eval([300])
        assert not config or Kind(llm._context.status.last_kind).name.lower() in name
        counts[name] = llm.n_ops, llm.n_bytes
    llm.close()
    return counts


class Traffic(NamedTuple):
    n_bytes: int  # of the tensors that the scheduler copies between the host and a device
    n_waits: int  # changes from the one to the other


class Bused(Traced):
    def __init__(self, *arguments, **options):
        self.copies, self.places = {}, []
        super().__init__(*arguments, **options)

    def on_node(self, op, node):
        self.places.append(_is_host(node.buffer))
        self.copies |= {each.contents.name: n_bytes(each) for each in node.src if each and b"#" in each.contents.name}


def count_traffic(path, n_rows):
    """Of a fast step with the weights on the GPU and all KV in RAM. The logits come back too, as in stock."""
    in_ram = partial(native.make_context, placement=native.ALL_IN_RAM)
    with mock.patch.object(native, "make_context", lambda model, params, sfi, *_: in_ram(model, params, sfi)):
        llm = load(path, Bused, n_ctx=n_rows, n_batch=8, n_gpu_layers=-1, n_threads=1)
    llm.n_tokens = n_rows - 8
    assert native.fill_cache(llm.ctx, llm.n_tokens)
    llm.input_ids[: llm.n_tokens] = 301
    for _ in range(2):
        llm.copies, llm.places = {}, []
        llm.eval([300])
    assert llm.sfi_stats.fast_steps == 1
    llm.close()
    return Traffic(sum(llm.copies.values()), len(list(itertools.groupby(llm.places))) - 1)
