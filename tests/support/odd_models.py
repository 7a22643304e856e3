"""Tiny models with odd metadata. As a program, it tries a seeded series of them: FOLDER SEED COUNT."""

import copy
import functools
import math
import random
import sys
from pathlib import Path

import gguf
import tiny_models

TYPES = gguf.GGUFValueType
SCALARS = [
    *((n, TYPES.UINT32) for n in (0, 1, 2, 3, 31, 65, 513, 4096, 1 << 20, 2**31, 2**32 - 1)),
    *((x, TYPES.FLOAT32) for x in (0.0, -1.0, 2.0, 1e30, math.nan, math.inf)),
    (-1, TYPES.INT32),
    (2**64 - 1, TYPES.UINT64),
    (True, TYPES.BOOL),
    *((text, TYPES.STRING) for text in ("x\n\x1b[2J", "2", "gpt2", "none", "yarn")),
]
LISTS = [([2, 2], TYPES.ARRAY), ([0, 0, 0, 0], TYPES.ARRAY), ([-1] * 2000, TYPES.ARRAY), (["a"], TYPES.ARRAY)]
# Keys that real files have and the tiny ones lack.
FURTHER = [
    *(f"{{}}.rope.{name}" for name in ("freq_base", "dimension_count", "scaling.type", "scaling.factor")),
    *("{}.rope.scaling.original_context_length", "{}.attention.sliding_window", "{}.expert_count", "{}.vocab_size"),
    *(f"tokenizer.ggml.{name}" for name in ("pre", "add_bos_token", "eot_token_id", "padding_token_id")),
    *(f"general.sampling.{name}" for name in ("temp", "top_k", "top_p", "penalty_last_n")),
    *("split.count", "general.type"),
]


@functools.cache
def _sound(folder, family):
    """The metadata and tensors of a sound model."""
    reader = gguf.GGUFReader(tiny_models.write_model(Path(folder, f"{family}.gguf"), family))
    fields = (field for name, field in reader.fields.items() if not name.startswith("GGUF."))
    metadata = {field.name: gguf.GGUFValue(field.contents(), *field.types) for field in fields}
    return metadata, {tensor.name: tensor.data for tensor in reader.tensors}


def write_odd(folder, family, changes):
    """`changes` has a value and its type, or None to leave the key out. `{}` in a key is the architecture."""
    metadata, tensors = _sound(folder, family)
    writer = gguf.GGUFWriter(path := Path(folder, "odd.gguf"), "")
    writer.kv_data[0] = copy.copy(metadata)
    for key, change in changes.items():
        writer.kv_data[0].pop(key := key.format(metadata["general.architecture"].value), None)
        if change:
            writer.add_key_value(key, *change)
    return tiny_models._finish(writer, tensors, path)


def main(folder, seed, count):
    """Each must give a reply or a line of ours. The last line printed names any that does not."""
    from sfi_gguf import Llama, Model, SfiError

    rng, n_refused = random.Random(seed), 0
    for _ in range(count):
        family = rng.choice([*tiny_models.FAMILIES, *tiny_models.DECLINED])
        changes = {rng.choice([*_sound(folder, family)[0], *FURTHER]): rng.choice([*SCALARS, *LISTS, None])}
        print(family, repr(changes)[:200], flush=True)
        path = write_odd(folder, family, changes)
        try:
            with Model(path, n_threads=1) as model:
                model.respond([{"role": "user", "content": "the cät"}], max_tokens=2).result()
        except SfiError as error:
            assert str(error).isprintable(), error
            n_refused += 1
        try:
            Llama(path, n_threads=1, n_threads_batch=1, verbose=False).tokenize("the cät".encode())
        except ValueError as error:
            assert str(error).isprintable(), error
    print(n_refused)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
