"""Wrote the files beside it, and two of the models in `../converted-v1`.

Run it with release fe8b5ce installed, and that commit's `tests/` on the path.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import tiny_models
from chat_tools import words

import sfi_gguf

os.chdir(Path(__file__).parent)
os.environ["SFI_GGUF_CACHE"] = "."
THIN = {"n_head": 1, "n_head_kv": 1, "head_size": 32, "n_ff": 32}


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "sfi_gguf", *arguments, "-t", "1"], capture_output=True, check=True)


Path("converted-v1/tiny").mkdir(parents=True, exist_ok=True)
plain = tiny_models.write_model(Path("converted-v1/tiny/plain-Q8_0.gguf"), "llama", mixers=("attention",), **THIN)
tiny_models.write_model(Path("converted-v1/tiny/window-Q8_0.gguf"), "gemma3", mixers=("attention",) * 2, **THIN)

expected = {}
for name in ("plain", "window"):
    with sfi_gguf.Model(f"tiny/{name}", n_threads=1) as model:
        chat = sfi_gguf.Conversation(model, system="the cat", max_tokens=4, temperature=0)
        result = chat.ask(words(150))
        chat.save(f"{name}.json")
        after = chat.ask("a dog")
        expected[name] = [after.text, after.cached_tokens]

Path("document.txt").write_text(words(1050))
command("chat", "tiny/plain", "-f", "document.txt", "-p", "the red key", "-c", "2048", "-n", "4", "--temp", "0")

config = sfi_gguf.SfiConfig(recent=16, min_selected=24, max_selected=24, echo=12)
llm = sfi_gguf.Llama(plain, sfi=config, n_ctx=256, n_batch=8, n_threads=1, n_threads_batch=1, verbose=False)
llm.eval(range(290, 390))
objects = {"llama": llm, "state": llm.save_state(), "config": config, "stats": llm.sfi_stats, "result": result}
Path("objects.pickle").write_bytes(pickle.dumps(objects | {"document": sfi_gguf.Document("a.txt", "the cat")}))
llm.load_state(objects["state"])
expected["state"] = llm([*range(290, 390), 301], max_tokens=4, temperature=0)["choices"][0]["text"]

bench = ("bench", "tiny/plain", "--depth", "2200", "-n", "20", "--rounds", "1", "--batch", "8", "--json")
Path("bench.json").write_bytes(command(*bench).stdout)
evaluate = ("eval", "tiny/plain", "--depth", "2500", "--tasks", "prose", "--tokens", "20", "--json")
Path("eval.json").write_bytes(command(*evaluate).stdout)
Path("expected.json").write_text(json.dumps(expected, indent=1))
