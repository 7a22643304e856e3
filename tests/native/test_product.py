"""The weights' product against float64, on every instruction set and under the sanitizers."""

from contextlib import closing
from itertools import product

import kernel_runner
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

TYPES = ("q8_0", "q4_0x8", "q4_kx8", "q6_k")
X86 = ("avx2", "avx512")


@pytest.fixture(scope="module", params=kernel_runner.PARAMS)
def runner(request):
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
            quants[..., :192], quants[..., 192:] = 0xFF, 0x80
        units = (rng.uniform(1, 2, (*shape, 1)) * 1e-3).astype(np.float16).view(np.uint8)
        stored = np.concatenate([quants, units], axis=-1).reshape(n_rows, -1)
        return stored, dequantize(stored, Type.Q6_K)
    units = (rng.uniform(1, 2, (*shape, 2)) * (1e-3, 8e-3)).astype(np.float16).view(np.uint8)
    scales, offsets = rng.integers(0, 64, (2, *shape, 8), np.uint8)
    quants = rng.integers(0, 256, (*shape, 128), np.uint8) | np.uint8(0xFF * (values.std() == 0))
    plain = np.concatenate([units, six_bits(scales, offsets), quants], axis=-1)
    by_block = (x.reshape(-1, 8, *x.shape[1:]).transpose(0, 2, 3, 1) for x in (scales, offsets))
    packed = six_bits(*by_block).reshape(n_rows // 8, shape[1], 96)
    parts = [interleave(units[..., :2], 2), interleave(units[..., 2:], 2), packed, interleave(quants, 8)]
    return np.concatenate(parts, axis=-1), dequantize(plain.reshape(n_rows, -1), Type.Q4_K)


@pytest.mark.parametrize("name", TYPES[:3])
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_tokens", "threads"),
    [(8, 256, 17, 1), (72, 576, 37, 3), (40, 1024, 300, 2), (136, 32, 65, 8)],
)
def test_it_errs_no_more_than_upstreams_rounding_of_the_tokens(runner, name, n_rows, n_columns, n_tokens, threads):
    rng = np.random.default_rng(n_rows)
    n_columns += -n_columns % 256 if name == "q4_kx8" else 0
    stored, weights = make_weights(name, rng.standard_t(4, (n_rows, n_columns)).astype(np.float32), rng)
    x = (rng.standard_t(3, (n_tokens, n_columns)) * 10.0 ** rng.uniform(-4, 4, (n_tokens, 1))).astype(np.float32)

    exact = x.astype(np.float64) @ weights.T
    sizes = np.abs(x).max(axis=1, keepdims=True)
    upstream = sizes * dequantize(quantize(x / sizes, Type.Q8_0), Type.Q8_0).astype(np.float64) @ weights.T
    ours = runner.multiply(TYPES.index(name), stored, n_rows, x, threads)
    assert np.std((ours - exact) / sizes) < 1.1 * np.std((upstream - exact) / sizes)
    np.testing.assert_array_equal(runner.multiply(TYPES.index(name), stored, n_rows, x, 1), ours)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(("n_rows", "n_columns", "threads"), [(8, 32, 1), (72, 576, 3), (40, 224, 8), (1200, 1024, 2)])
def test_a_few_tokens_get_the_bits_that_each_would_get_alone(runner, name, n_rows, n_columns, threads):
    if runner.kernel not in X86:
        pytest.skip("a few tokens go to upstream's kernels")
    rng = np.random.default_rng(n_rows)
    n_columns += -n_columns % 256 if "_k" in name else 0
    stored, weights = make_weights(name, rng.standard_t(4, (n_rows, n_columns)).astype(np.float32), rng)
    x = rng.normal(size=(16, n_columns)).astype(np.float32)

    ours = runner.multiply(TYPES.index(name), stored, n_rows, x, threads)
    exact = x.astype(np.float64) @ weights.T
    assert np.std(ours - exact) < (5e-5 if name == "q8_0" else 8e-3) * np.std(exact)  # 16 bits of a token, or 8
    for some in (np.s_[5:6], np.s_[3:10]):
        np.testing.assert_array_equal(runner.multiply(TYPES.index(name), stored, n_rows, x[some], 1), ours[some])


@pytest.mark.parametrize(("name", "repeats"), [*product(TYPES, [1]), *product(TYPES[:3], [6])])
@pytest.mark.parametrize("weight", [1, -1, 0])
def test_sums_do_not_overflow_on_aligned_operands_and_zeros_stay_finite(runner, name, repeats, weight):
    if name == "q6_k" and runner.kernel not in X86:
        pytest.skip("it goes to upstream's kernels")
    stored, weights = make_weights(name, np.full((8, 512), weight, np.float32), np.random.default_rng(0))
    x = np.repeat([[3.0], [-3.0], [0.0]] * repeats, 512, axis=1)
    np.testing.assert_allclose(runner.multiply(TYPES.index(name), stored, 8, x, 2), x @ weights.T, rtol=2e-3, atol=1e-6)
