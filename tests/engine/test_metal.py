"""Metal cannot run here, so the portable form's graphs are held to what ggml_metal_device_supports_op asks of them.

The conditions are those of upstream's ggml-metal-device.m and, for row lists, the assertions in ggml-metal-ops.cpp.
"""

import re
from dataclasses import replace

import gguf
import pytest
from engine_tools import SCOUTING, SMALL, load, random_tokens, step
from portable_tools import Traced, base_of

F32, F16, Q4_0, Q8_0, I32 = (gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "Q4_0", "Q8_0", "I32"))
HEAD_SIZES = (32, 40, 48, 64, 72, 80, 96, 112, 128, 192, 256, 320, 512, 576)


def has_whole_rows(t):
    block, size = gguf.GGML_QUANT_SIZES[t.type]
    return t.ne[0] == block or t.nb[0] == size


def is_contiguous(t):
    block, stride = gguf.GGML_QUANT_SIZES[t.type]
    counts = [t.ne[0] // block, *t.ne[1:]]
    for count, nb in zip(counts, t.nb, strict=True):
        if count > 1 and nb != stride:
            return False
        stride *= count
    return True


def flash_attention(node, q, k, v, mask, _sinks, rows):
    fits = q.ne[0] in HEAD_SIZES and (k.ne[0], k.type) == (v.ne[0], v.type) and k.type in (F16, Q8_0, Q4_0)
    if rows is None:
        return fits
    is_list = rows.type == I32 and is_contiguous(rows) and rows.ne[1:] == [q.ne[3], 1, 1] and rows.ne[0] % 64 == 0
    return fits and is_list and mask.ne[3] == q.ne[3] and is_contiguous(mask) and k.ne[3] == v.ne[3] == 1


def of_floats(node, a, *_):
    return has_whole_rows(a) and a.type in (F32, F16)


def binary(node, a, b, *_):
    return of_floats(node, a) and has_whole_rows(b) and a.type == b.type


def copy(node, a, *_):
    return node.type in {F32: (F32, F16, I32), I32: (F32, I32)}.get(a.type, (F32, F16))


RULES = {
    **dict.fromkeys(("SCALE", "FILL", "CLAMP", "SQR", "SQRT", "LOG", "UNARY", "SUM_ROWS", "SOFT_MAX"), of_floats),
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), binary),
    **dict.fromkeys(("CPY", "CONT"), copy),
    **dict.fromkeys(("POOL_1D", "POOL_2D", "TOP_K"), lambda node, a, *_: a.type == F32 and is_contiguous(a)),
    **dict.fromkeys(("ARANGE", "REPEAT", "GET_ROWS"), lambda *_: True),
    "ARGMAX": lambda node, a, *_: a.type == F32 and has_whole_rows(a),
    "CONCAT": lambda node, a, b, *_: node.type == a.type == b.type and a.type in (F32, F16, I32),
    "MUL_MAT": lambda node, a, b, *_: b.type == F32,
    "SET_ROWS": lambda node, a, *_: a.type == F32 and node.type in (F32, F16, Q8_0, Q4_0),
    "FLASH_ATTN_EXT": flash_attention,
}
STOCKS_OWN = {"RMS_NORM", "ROPE", "GLU", "ADD_ID", "MUL_MAT_ID", "ARGSORT"}


class Judged(Traced):
    def __init__(self, *arguments, **options):
        self.verdicts = []
        super().__init__(*arguments, **options)

    def on_node(self, op, node):
        if op not in STOCKS_OWN:
            sources = [source.contents if source else None for source in node.src[:6]]
            self.verdicts.append((op, op in RULES and RULES[op](node, *sources)))
        if op == "FLASH_ATTN_EXT" and node.src[5]:
            assert base_of(node.src[1]).name.startswith(b"cache_k")  # in place


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss"])
@pytest.mark.parametrize("kv_type", [F16, Q8_0, Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    "config", [SMALL, replace(SMALL, refine=True), SCOUTING], ids=["frozen", "refined", "scouting"]
)
def test_metal_has_every_op_of_every_step(tiny, monkeypatch, family, kv_type, config):
    monkeypatch.setenv("SFI_GGUF_OP", "portable")
    llm = load(tiny(family), Judged, sfi=config, type_k=int(kv_type), type_v=int(kv_type), n_threads=1)
    kinds, verdicts = [], []
    for n_more in (10, 190, 0):
        if n_more:
            llm.eval(random_tokens(n_more))
        llm.verdicts.clear()
        kinds.append(step(llm, 300))
        verdicts += llm.verdicts
    assert kinds == ["dense", "slow", "fast"]
    # On a GPU, a sliding-window layer's step is upstream's own flash attention.
    assert {op for op, is_supported in verdicts if not is_supported} <= ({"SFI_ATTN"} if family != "llama" else set())
    assert ("TOP_K", True) in verdicts


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss"])
def test_metal_has_every_op_of_a_draft_and_of_its_peaks(tiny, monkeypatch, family):
    monkeypatch.setenv("SFI_GGUF_OP", "portable")
    llm = load(tiny(family), Judged, sfi=SCOUTING, n_threads=1)
    llm.eval(random_tokens(200)), llm.eval([300]), llm.verdicts.clear()
    llm._context.watch(range(5, 150))
    assert len(llm._context.step([301, 302, 303])) == 3
    assert {op for op, is_supported in llm.verdicts if not is_supported} <= {"SFI_ATTN"}
    assert ("ARGMAX", True) in llm.verdicts


def test_upstream_still_names_each_of_those_ops(upstream):
    source = (upstream / "vendor/llama.cpp/ggml/src/ggml-metal/ggml-metal-device.m").read_text(encoding="utf-8")
    function = source[source.index("bool ggml_metal_device_supports_op") :]
    assert set(RULES) <= set(re.findall(r"case GGML_OP_(\w+):", function))
