"""Wrote the files beside it, and the hybrid model in `../converted-v1`.

Run it in a clone, with release e2169e5 installed and that commit's `tests/support` on the path.
"""

import argparse
import gzip
import inspect
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import tiny_models
from chat_tools import words

import sfi_gguf
from sfi_gguf.cli.main import build_parser

os.chdir(Path(__file__).parent)
os.environ.update(SFI_GGUF_CACHE=".", SFI_GGUF_DATA="data")
THIN = {"n_head": 1, "n_head_kv": 1, "head_size": 32, "n_ff": 32}
# So small that 150 tokens have fast steps.
SMALL = sfi_gguf.SfiConfig(recent=16, min_selected=24, max_selected=24, echo=12, scout=16)
LOOK_UP = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}}}


def output(*command):
    return subprocess.run(command, input="", capture_output=True, check=True, encoding="utf-8").stdout


def sfi(*arguments):
    return output(sys.executable, "-S", "-m", "sfi_gguf", *arguments)


def parameters(function):
    try:
        return [name for name in inspect.signature(function).parameters if name != "self"]
    except (TypeError, ValueError):
        return []


def surface():
    """Each public name and method with its parameters, and each command's flags."""
    names = {}
    for name in sfi_gguf.__all__:
        value = getattr(sfi_gguf, name)
        names[name] = [] if name == "Reply" else parameters(value)  # only the library makes a reply
        for member in vars(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                names[f"{name}.{member}"] = parameters(getattr(value, member))
    (commands,) = (each.choices for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    flags = {name: list(parser._option_string_actions) for name, parser in commands.items()}
    return {"names": names, "options": list(sfi_gguf.Options.__annotations__), "flags": flags}


def manual():
    """The Python programs of the docs, and their lines that run `sfi-gguf`."""
    files = output("git", "ls-tree", "-r", "--full-tree", "--name-only", "e2169e5", "README.md", "docs").split()
    programs, commands = [], []
    for name in (name for name in files if name.endswith(".md")):
        page = output("git", "show", f"e2169e5:{name}")
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
            if language == "python":
                programs.append(f"## {name}\n\n```python\n{code}```\n")
            elif language == "sh":
                commands += re.findall(r"(?<!\S)sfi-gguf .*", code.replace("\\\n", ""))
    return "\n".join([*programs, "## Commands\n\n```sh", *commands, "```\n"])


tiny_models.write_model(Path("../converted-v1/tiny/hybrid-Q8_0.gguf"), "lfm2", mixers=("conv", "attention"), **THIN)
shutil.copytree("../converted-v1", "converted-v1")

expected = {}
for name, kv in (("plain", "q8_0"), ("window", "f16"), ("hybrid", "f16")):
    with sfi_gguf.Model(f"tiny/{name}", n_threads=1, sfi=SMALL, type_k=kv, type_v=kv) as model:
        chat = sfi_gguf.Conversation(model, system="the cat", tools=[LOOK_UP], tool_choice="none", temperature=0)
        assert chat.ask("the key", files=[sfi_gguf.Document("a.txt", words(150))], max_tokens=4).sfi.fast_steps
        chat.save(f"{name}.json")
        after = chat.ask("a dog", max_tokens=4)
        expected[name] = [after.text, after.cached_tokens]

Path("document.txt").write_text(words(2500))  # long enough to be read sparsely
greedy = ("-n", "4", "--temp", "0", "-t", "1")
sfi("chat", "tiny/plain", "-f", "document.txt", "-p", "the red key", "-c", "4096", *greedy)

llm = sfi_gguf.Llama("converted-v1/tiny/plain-Q8_0.gguf", n_ctx=2560, n_batch=512, n_threads=1, verbose=False)
tokens = [290 + i % 100 for i in range(2450)]
llm.eval(tokens)
state = llm.save_state()
Path("state.pickle.gz").write_bytes(gzip.compress(pickle.dumps(state)))
llm.load_state(state)
expected["state"] = llm([*tokens, 301], max_tokens=4, temperature=0)["choices"][0]["text"]

bench = ("bench", "tiny/plain", "--depth", "2200", "-n", "20", "--rounds", "1", "--batch", "8", "-t", "1", "--json")
Path("bench.json").write_text(sfi(*bench))
evaluate = ("eval", "tiny/plain", "--depth", "2500", "--tasks", "prose", "--tokens", "20", "-t", "1", "--json")
Path("eval.json").write_text(sfi(*evaluate, "--no-cache"))
Path("expected.json").write_text(json.dumps(expected, indent=1))
Path("surface.json").write_text(json.dumps(surface(), separators=(",", ":")).replace("],", "],\n"))
Path("manual.md").write_text(manual(), encoding="utf-8")
shutil.rmtree("converted-v1")
