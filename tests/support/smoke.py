"""Checks an installed wheel on this CPU, with no download and no test tools, and prints the variant and the kernel.

python tests/support/smoke.py
"""

import tempfile
from pathlib import Path

import numpy as np
import tiny_models

import sfi_gguf
from sfi_gguf.runtime import backend

CONFIG = sfi_gguf.SfiConfig(recent=16, min_selected=24, max_selected=24, echo=12, scout=0)
TOKENS = np.random.default_rng(0).integers(300, tiny_models.N_VOCAB, 128).tolist()


def read(path, sfi):
    """The logits after a prompt, and the statistics of a few more steps."""
    llm = sfi_gguf.Llama(path, sfi=sfi, n_threads=1, n_threads_batch=1, verbose=False)
    llm.eval(TOKENS[:-8])
    logits = np.ctypeslib.as_array(sfi_gguf.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).copy()
    for token in TOKENS[-8:]:
        llm.eval([token])
    stats = llm.sfi_stats
    llm.close()
    return logits, stats


with tempfile.TemporaryDirectory() as folder:
    path = tiny_models.write_model(Path(folder, "modèle 模型.gguf"), "llama")
    ours, stats = read(path, CONFIG)
    stock, _ = read(path, None)
    assert np.linalg.norm(ours - stock) < 0.02 * np.linalg.norm(stock)
    assert stats.fast_steps > 0, stats
    with sfi_gguf.Model(path, n_threads=1, n_gpu_layers=0) as model:
        assert sfi_gguf.Conversation(model).ask("Hello", max_tokens=4, temperature=0).reply_tokens > 0
print(backend.cpu_variant(), stats.kernel)
