"""llama.cpp's flags for a model and for its replies, shared by the commands that run one."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sfi_gguf.cli import options
from sfi_gguf.cli.terminal import download_bar, note, warn
from sfi_gguf.errors import InputError, ModelError

if TYPE_CHECKING:
    from sfi_gguf.chat.model import Model
    from sfi_gguf.chat.options import Options
    from sfi_gguf.policy import SfiConfig

DEFAULT_MODEL = "Qwen/Qwen3-4B-GGUF:Q4_K_M"
DEFAULT_SIZE = "about 2.5 GB"
CACHE_GB = 10
PARALLEL = 4
# These are made for one model, and would spoil another.
OWN_FLAGS = (
    "draft_model",
    "mmproj",
    "lora",
    "lora_scale",
    "rope_scaling",
    "rope_scale",
    "yarn_orig_ctx",
    "chat_template_file",
)
MAX_DRAFT = 15  # as in SfiConfig, which is slow to import


def add_model_name(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"{options.MODEL_HELP} (default: {default})")
    add("-m", "--model", dest="model_flag", metavar="MODEL", help="MODEL, as in llama.cpp")
    add("-hf", "--hf-repo", dest="model_flag", type=_hub_name, metavar="REPO", help="user/repo[:quant]")


def add_model_options(parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL) -> None:
    add_model_name(parser, default)
    count, or_default = options.positive_int, options.or_default
    add = parser.add_argument_group("the model").add_argument
    add("-c", "--ctx-size", type=or_default(count, "0"), metavar="N",
        help="the longest context in tokens (default: the model's; memory is taken as it fills)")  # fmt: skip
    add("-t", "--threads", type=or_default(options.thread_count, "-1", "0"), metavar="N",
        help="default: the performance cores")  # fmt: skip
    add("-ngl", "--gpu-layers", "--n-gpu-layers", type=_gpu_layers, metavar="N",
        help="layers on the GPU: a number, all, or auto (default)")  # fmt: skip
    add("-nkvo", "--no-kv-offload", action="store_true",
        help="keep the KV cache in RAM (default: only what the GPU has no room for)")  # fmt: skip
    kv_type = options.one_of(*options.KV_TYPES)
    add("-ctk", "--cache-type-k", type=kv_type, metavar="TYPE",
        help="f16, q8_0 or q4_0 (default: f16, or q8_0 if only that fits)")  # fmt: skip
    add("-ctv", "--cache-type-v", type=kv_type, metavar="TYPE", help="the same for values")
    add("--attention", choices=("sfi", "fast", "dense", "stock"), default="sfi",
        help="fast is quicker than sfi and less exact; dense is exact; stock is llama.cpp's")  # fmt: skip
    add("--draft", "--draft-max", "--draft-n", type=options.int_between(0, 2**31 - 1), default=MAX_DRAFT, metavar="N",
        help=f"tokens to guess at most; 0 is off (default and limit: {MAX_DRAFT})")  # fmt: skip
    add_draft_model(add)
    add("--lora", type=options.non_blank, metavar="FILE", help="a LoRA adapter, in GGUF")
    add("--lora-scale", type=options.float_between(-100, 100), metavar="X", help="its strength (default: 1)")
    add("-mm", "--mmproj", type=options.non_blank, metavar="FILE",
        help="the projector with which the model sees pictures (default: the one that came with it)")  # fmt: skip
    add("--no-mmproj", action="store_true", help="use no projector, and keep no memory for one")
    add("--rope-scaling", choices=("none", "linear", "yarn"), help="default: the model's")
    add("--rope-scale", type=options.float_between(0.01, 1024), metavar="X", help="stretch the context X times")
    add("--yarn-orig-ctx", type=or_default(count, "0"), metavar="N", help="the length that YaRN stretches")
    add("--chat-template-file", metavar="FILE", help="a Jinja template in place of the model's")
    # These two are in many copied commands, and there is nothing to choose here.
    add("--jinja", action="store_true", help=argparse.SUPPRESS)
    add("-fa", "--flash-attn", nargs="?", choices=("on", "off", "auto"), help=argparse.SUPPRESS)
    add("--no-cache", action="store_true", help="do not keep long prompts on disk")
    add("--cache-size", type=options.float_between(0.01, 1e6), default=CACHE_GB, metavar="GB",
        help=f"the most that the prompt cache holds (default: {CACHE_GB})")  # fmt: skip


def add_draft_model(add: Callable[..., object]) -> None:
    add("-md", "--draft-model", "--model-draft", type=options.non_blank, metavar="MODEL",
        help="a small model of the same family, to guess tokens (default: the model's own head, if any)")  # fmt: skip


def add_reply_options(parser: argparse.ArgumentParser) -> None:
    number, or_default = options.float_between, options.or_default
    whole = options.int_between(0, 2**31 - 1)
    add = parser.add_argument_group("replies").add_argument
    add("-n", "--predict", "--n-predict", type=or_default(options.positive_int, "-1", "-2"), metavar="N",
        help="the longest reply in tokens (default: no limit)")  # fmt: skip
    add("-s", "--seed", type=or_default(options.seed, "-1"), metavar="N", help="default: random")
    add("--temp", "--temperature", type=number(0, 100), metavar="T", help="0 is greedy (default: the model's, or 0.8)")
    add("--top-k", type=whole, metavar="N", help="0 is off (default: the model's, or 40)")
    add("--top-p", type=number(0, 1), metavar="P", help="1 is off (default: the model's, or 0.95)")
    add("--min-p", type=number(0, 1), metavar="P", help="0 is off (default: the model's, or 0.05)")
    add("--repeat-penalty", type=number(0.01, 100), metavar="X", help="1 is off")
    add("--presence-penalty", type=number(-2, 2), metavar="X", help="0 is off")
    add("--frequency-penalty", type=number(-2, 2), metavar="X", help="0 is off")
    add("-rea", "--reasoning", choices=("on", "off", "auto"), default="auto", help="auto (default) is the template's")
    add("--reasoning-budget", type=or_default(whole, "-1"), metavar="N", help="tokens of reasoning (default: no limit)")


def reply_options(args: argparse.Namespace, only: Collection[str] | None = None) -> Options:
    """`only` limits them to those of some flags, by `dest`."""
    from sfi_gguf.chat.options import checked

    same = ("seed", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")
    names = {name: name for name in (*same, "reasoning_budget")} | {"predict": "max_tokens", "temp": "temperature"}
    values = vars(args) | {"reasoning": {"on": True, "off": False, "auto": None}[args.reasoning]}
    names["reasoning"] = "reasoning"
    return checked({name: values[dest] for dest, name in names.items() if only is None or dest in only})


def system_message(args: argparse.Namespace) -> str | None:
    from sfi_gguf.files.read import read_document

    file, encoding = getattr(args, "system_prompt_file", None), getattr(args, "encoding", None)
    return read_document(file, encoding) if file else getattr(args, "system_prompt", None)


def model_name(args: argparse.Namespace) -> str | None:
    """The model that the user named, if any."""
    names: list[str] = [name for name in (args.model, args.model_flag) if name is not None]
    if len(names) > 1:
        raise InputError(f"two models are named, {names[0]} and {names[1]}; give one")
    return names[0] if names else None


def open_model(args: argparse.Namespace, name: str | None = None, *, sfi: SfiConfig | None = None) -> Model:
    """Loads the model, with a download's progress on stderr.

    `name` and `sfi` replace those of the command line.
    """
    from sfi_gguf.chat.model import Model
    from sfi_gguf.cli import leftovers
    from sfi_gguf.files.read import read_document
    from sfi_gguf.policy import SfiConfig

    leftovers.remove()
    template = read_document(args.chat_template_file) if args.chat_template_file else None
    name = name or model_name(args)
    configs = {"sfi": SfiConfig(), "fast": SfiConfig.fast(), "dense": SfiConfig.dense(), "stock": None}
    sfi = sfi or configs[args.attention]
    name = _default_model() if name is None else name
    cache_dir, cache_bytes = _prompt_cache(args)
    with download_bar() as on_download:
        return Model(
            name,
            n_ctx=args.ctx_size,
            n_threads=args.threads,
            parallel=getattr(args, "parallel", None) or PARALLEL,
            n_gpu_layers=args.gpu_layers,
            offload_kqv=not args.no_kv_offload,
            type_k=args.cache_type_k,
            type_v=args.cache_type_v,
            sfi=sfi and replace(sfi, draft=min(args.draft, MAX_DRAFT)),
            draft_model=args.draft_model,
            lora=args.lora,
            lora_scale=1.0 if args.lora_scale is None else args.lora_scale,
            mmproj=False if args.no_mmproj else args.mmproj,
            rope_scaling=args.rope_scaling,
            rope_scale=args.rope_scale,
            yarn_orig_ctx=args.yarn_orig_ctx,
            chat_template=template,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            on_download=on_download,
        )


def prompt_cache_folder() -> Path:
    from sfi_gguf.models import cache_folder

    return cache_folder() / "prompts"


def eval_cache_folder() -> Path:
    """With a cap of its own, so that an evaluation never pushes out the user's documents."""
    return prompt_cache_folder() / "eval"


def _prompt_cache(args: argparse.Namespace) -> tuple[Path | None, int]:
    """Its folder and its cap in bytes. With --no-history it is only read."""
    if args.no_cache:
        return None, 0
    if getattr(args, "no_history", False):
        return prompt_cache_folder(), 0
    return _open_prompt_cache(args.cache_size), int(args.cache_size * 1e9)


def _open_prompt_cache(gigabytes: float) -> Path | None:
    folder = prompt_cache_folder()
    try:
        folder.mkdir(0o700, parents=True)
    except FileExistsError:
        return folder  # so the user has been told
    except OSError as error:
        warn(f"the prompt cache is off: cannot make {folder}: {error.strerror}; SFI_GGUF_CACHE moves it")
        return None
    note(f"long prompts are kept in {folder}, up to {gigabytes:g} GB; see `sfi-gguf cache`, or use --no-cache")
    return folder


def _default_model() -> str:
    from sfi_gguf.models import find_local

    if find_local(DEFAULT_MODEL):
        return DEFAULT_MODEL
    if sys.stdin.isatty() and sys.stderr.isatty():
        print(f"No model given. Download {DEFAULT_MODEL}, {DEFAULT_SIZE}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return DEFAULT_MODEL
    raise ModelError(
        f"no model given; name one from `sfi-gguf list`, or get the default ({DEFAULT_SIZE}): "
        f"sfi-gguf pull {DEFAULT_MODEL}"
    )


def _hub_name(text: str) -> str:
    """With its host, a name is never taken for a path."""
    return text if "hf.co/" in text or "huggingface.co/" in text else f"hf.co/{text}"


def _gpu_layers(text: str) -> int | None:
    if text in ("auto", "all"):
        return None if text == "auto" else -1
    return options.int_between(-2, 2**31 - 1)(text)
