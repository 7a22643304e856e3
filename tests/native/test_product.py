"""The weights' product against float64, on every instruction set and under the sanitizers."""

from contextlib import closing
from itertools import product

import kernel_runner
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

TYPES = ("q8_0", "q4_0x8", "q4_kx8", "q6_k", "q5_k")


@pytest.fixture(scope="module", params=kernel_runner.PARAMS)
def runner(request):
    if kernel_runner.BUILDS[request.param].kernel not in ("avx2", "avx512"):
        pytest.skip("the weights go to upstream's kernels")
    with closing(kernel_runner.Runner([*kernel_runner.build(request.param), "product"])) as runner:
        yield runner


def interleave(fields, width):
    """[rows][blocks][bytes] to [rows / 8][blocks][bytes], with `width` bytes from each of 8 rows in turn."""
    n_rows, n_blocks, _ = fields.shape
    pieces = fields.reshape(n_rows // 8, 8, n_blocks, -1, width)
    return pieces.transpose(0, 2, 3, 1, 4).reshape(n_rows // 8, n_blocks, -1)


def six_bits(scales, offsets):
    """Eight of each in 12 bytes."""
    halves = [(x[..., :4], x[..., 4:]) for x in (scales, offsets)]
    low_bits = halves[0][1] & 15 | (halves[1][1] & 15) << 4
    return np.concatenate([*(first | last >> 4 << 6 for first, last in halves), low_bits], axis=-1)


def make_weights(name, values, rng):
    """The bytes as upstream lays them out, and the numbers that they stand for. The K types' are random."""
    n_rows, n_columns = values.shape
    if name == "q8_0":
        stored = quantize(values, Type.Q8_0)
        return stored, dequantize(stored, Type.Q8_0)
    if name == "q4_0x8":
        stored = quantize(values, Type.Q4_0)
        blocks = stored.reshape(n_rows, -1, 18)
        parts = [interleave(blocks[..., :2], 2), interleave(blocks[..., 2:] ^ 0x88, 8)]
        return np.concatenate(parts, axis=-1), dequantize(stored, Type.Q4_0)

    shape = (n_rows, n_columns // 256)
    if name == "q6_k":
        quants = rng.integers(0, 256, (*shape, 208), np.uint8)
        if values.std() == 0:
            quants[..., :192], quants[..., 192:] = 0xFF * int(values.flat[0] >= 0), 0x80
        units = (rng.uniform(1, 2, (*shape, 1)) * 1e-3).astype(np.float16).view(np.uint8)
        stored = np.concatenate([quants, units], axis=-1).reshape(n_rows, -1)
        return stored, dequantize(stored, Type.Q6_K)
    units = (rng.uniform(1, 2, (*shape, 2)) * (1e-3, 8e-3)).astype(np.float16).view(np.uint8)
    scales, offsets = rng.integers(0, 64, (2, *shape, 8), np.uint8)
    quants = rng.integers(0, 256, (*shape, 128), np.uint8) | np.uint8(0xFF * (values.std() == 0))
    if name == "q5_k":
        stored = np.concatenate([units, six_bits(scales, offsets), quants[..., :-33:-1], quants], axis=-1)
        return stored.reshape(n_rows, -1), dequantize(stored.reshape(n_rows, -1), Type.Q5_K)
    plain = np.concatenate([units, six_bits(scales, offsets), quants], axis=-1)
    by_block = (x.reshape(-1, 8, *x.shape[1:]).transpose(0, 2, 3, 1) for x in (scales, offsets))
    packed = six_bits(*by_block).reshape(n_rows // 8, shape[1], 96)
    parts = [interleave(units[..., :2], 2), interleave(units[..., 2:], 2), packed, interleave(quants, 8)]
    return np.concatenate(parts, axis=-1), dequantize(plain.reshape(n_rows, -1), Type.Q4_K)


def as_upstream_rounds(name, x):
    """To bytes, with a unit for each block of 32, or for the K types each span of 256."""
    runs = x.astype(np.float64).reshape(*x.shape[:-1], -1, 256 if "_k" in name else 32)
    units = np.abs(runs).max(-1, keepdims=True) / 127
    return (units * np.rint(runs / units)).reshape(x.shape)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_tokens", "threads"),
    [(8, 256, 17, 1), (72, 576, 37, 3), (40, 1024, 300, 2), (136, 32, 65, 8)],
)
def test_it_errs_no_more_than_upstreams_rounding_of_the_tokens(runner, name, n_rows, n_columns, n_tokens, threads):
    rng = np.random.default_rng(n_rows)
    n_columns += -n_columns % 256 if "_k" in name else 0
    stored, weights = make_weights(name, rng.standard_t(4, (n_rows, n_columns)).astype(np.float32), rng)
    x = (rng.standard_t(3, (n_tokens, n_columns)) * 10.0 ** rng.uniform(-4, 4, (n_tokens, 1))).astype(np.float32)

    exact = x.astype(np.float64) @ weights.T
    sizes = np.abs(x).max(axis=1, keepdims=True)
    upstream = as_upstream_rounds(name, x) @ weights.T
    ours = runner.multiply(TYPES.index(name), stored, n_rows, x, threads)
    assert np.std((ours - exact) / sizes) < 1.01 * np.std((upstream - exact) / sizes)
    np.testing.assert_array_equal(runner.multiply(TYPES.index(name), stored, n_rows, x, 1), ours)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(("n_rows", "n_columns", "threads"), [(8, 32, 1), (72, 576, 3), (40, 224, 8), (1200, 1024, 2)])
def test_a_few_tokens_get_the_bits_that_each_would_get_alone(runner, name, n_rows, n_columns, threads):
    rng = np.random.default_rng(n_rows)
    n_columns += -n_columns % 256 if "_k" in name else 0
    stored, weights = make_weights(name, rng.standard_t(4, (n_rows, n_columns)).astype(np.float32), rng)
    x = rng.normal(size=(16, n_columns)).astype(np.float32)

    ours = runner.multiply(TYPES.index(name), stored, n_rows, x, threads)
    expected = (x if name == "q8_0" else as_upstream_rounds(name, x)) @ weights.T.astype(np.float64)  # Q8_0: 16 bits
    assert np.std(ours - expected) < (5e-5 if name == "q8_0" else 3e-4) * np.std(expected)
    for some in (np.s_[5:6], np.s_[3:10]):
        np.testing.assert_array_equal(runner.multiply(TYPES.index(name), stored, n_rows, x[some], 1), ours[some])


@pytest.mark.parametrize(("name", "repeats"), list(product(TYPES, [1, 6])))
@pytest.mark.parametrize("weight", [1, -1, 0])
def test_sums_do_not_overflow_on_aligned_operands_and_zeros_stay_finite(runner, name, repeats, weight):
    stored, weights = make_weights(name, np.full((8, 512), weight, np.float32), np.random.default_rng(0))
    x = np.repeat([[3.0], [-3.0], [0.0]] * repeats, 512, axis=1)
    np.testing.assert_allclose(runner.multiply(TYPES.index(name), stored, 8, x, 2), x @ weights.T, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    ("n_tokens", "shares_x", "threads"), [(1, True, 3), (9, False, 2), (90, True, 5), (600, False, 2)]
)
def test_each_use_of_an_expert_gets_that_matrixs_product(runner, name, n_tokens, shares_x, threads):
    """Some experts get many tokens, some a few and one none. A choice of -1 gives zeros."""
    rng, n_rows, kind = np.random.default_rng(n_tokens), 40, TYPES.index(name)
    stored, _ = make_weights(name, rng.normal(size=(6 * n_rows, 512)).astype(np.float32), rng)
    odds = [0.05, 0.5, 0.02, 0.3, 0, 0.1, 0.03]
    choices = np.array([rng.choice(7, 3, replace=False, p=odds) - 1 for _ in range(n_tokens)])
    x = rng.normal(size=(n_tokens, 1 if shares_x else 3, 512)).astype(np.float32)

    ours = runner.multiply(kind, stored, n_rows, x, threads, choices, 6)
    assert not ours[choices < 0].any()
    for expert in set(choices.ravel()) - {-1}:
        tokens = np.broadcast_to(x, (n_tokens, 3, 512))[choices == expert]
        alone = runner.multiply(kind, stored.reshape(6, -1)[expert], n_rows, tokens, 1)
        np.testing.assert_array_equal(ours[choices == expert], alone)
