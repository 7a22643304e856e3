"""The time left in a reading."""

import numpy as np
import pytest
from chat_tools import open_model, words

from sfi_gguf import SfiConfig
from sfi_gguf.chat.forecast import Forecast
from sfi_gguf.policy.reading import sparse_positions

# Tokens and milliseconds for each, as measured on granite-4.0-350m.
DENSE = {0: 3.3, 2048: 4.6, 8192: 9.0, 32000: 26.8}
SPARSE = {2048: 4.1, 7300: 4.8, 14500: 5.3, 22700: 6.3, 32000: 6.9}


@pytest.mark.parametrize("config", [SfiConfig(), SfiConfig.dense()], ids=["sparse", "dense"])
@pytest.mark.parametrize(("start", "end"), [(0, 32000), (0, 8000), (16000, 32000), (28000, 32000)])
@pytest.mark.parametrize("more_weights", [0, 9])
def test_it_is_within_a_quarter_from_a_tenth_of_the_way_on(config, start, end, more_weights):
    sparse, at = sparse_positions(config, start, end), np.arange(start, end)
    dense_ms, sparse_ms = (np.interp(at, list(curve), list(curve.values())) for curve in (DENSE, SPARSE))
    ms = more_weights + np.where((at >= sparse.start) & (at < sparse.stop), sparse_ms, dense_ms)
    seconds = np.add.reduceat(ms, range(0, len(at), 128)) / 1000
    seconds *= np.random.default_rng(0).normal(1, 0.02, len(seconds))
    seconds[0] += 5  # the weights come from the disk

    forecast = Forecast(start, end, sparse)
    for i, taken in enumerate(seconds, 1):
        left = forecast.after(min(start + 128 * i, end), taken)
        if i >= len(seconds) / 10:
            assert left == pytest.approx(seconds[i:].sum(), rel=0.25)


def test_a_reply_tells_it(tiny):
    with open_model(tiny()) as model:
        reply = model.complete(words(300), max_tokens=1)
        reply.result()
    assert reply.seconds_left == 0
