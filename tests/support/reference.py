"""The op, the Selector and the scout in float64 NumPy, written for reading. docs/attention.md has the formulas."""

import numpy as np

FLOOR = 1e-30
SPAN = 8  # rows that the portable scout grades together
BLOCK = 256  # rows that are coded together
BARS = 3.75e-4 * 2.0 ** np.arange(10)
LEAST_CHANCE = 1 / 16


def logits(q, k, scale, softcap=0.0):
    """q: [queries][heads][d], k: [rows][KV heads][d] -> [queries][heads][rows]"""
    group = q.shape[1] // k.shape[1]
    x = scale * (q.astype(np.float64).transpose(1, 0, 2) @ np.repeat(k, group, axis=1).transpose(1, 2, 0))
    x = x.transpose(1, 0, 2)
    return softcap * np.tanh(x / softcap) if softcap else x


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def attention(q, k, v, visible, *, scale, softcap=0.0, sinks=None):
    """Dense attention under a mask. visible: [queries][rows], or [queries][KV heads][rows]."""
    group = q.shape[1] // k.shape[1]
    visible = visible[:, None] if visible.ndim == 2 else np.repeat(visible, group, axis=1)
    x = np.where(visible, logits(q, k, scale, softcap), -np.inf)
    if sinks is None:
        p = softmax(x)
    else:
        p = softmax(np.concatenate([x, np.broadcast_to(sinks[:, None], (*x.shape[:2], 1))], -1))[..., :-1]
    return (p.transpose(1, 0, 2) @ np.repeat(v, group, axis=1).transpose(1, 0, 2)).transpose(1, 0, 2)


def fast_step_rows(n_rows, n_sink, recent_start, selected, echo=()):
    """selected: [KV heads][K] -> the mask of a fast step, [1][KV heads][rows]"""
    visible = np.zeros((len(selected), n_rows), bool)
    visible[:, :n_sink] = visible[:, recent_start:] = visible[:, list(echo)] = True
    np.put_along_axis(visible, np.asarray(selected), True, axis=1)
    return visible[None]


def scores(x, keys, *, refine=False, look_ahead=0):
    """The Selector's score of each candidate. x: logits [queries][heads][candidates] -> [KV heads][candidates]"""
    n, n_head_kv, _ = keys.shape
    f = _normalized(np.sqrt(softmax(x)).sum(0).reshape(n_head_kv, -1, n).sum(1) ** 2)

    if refine:
        u = np.arange(n) / max(n - 1, 1)
        r = _normalized(np.linalg.norm(keys, axis=2).T ** -0.5 * (np.exp(-0.568 * u**1.8) * (1 - u) ** 0.4) ** 0.7)
        share = (f * (f - r)).sum(1, keepdims=True) / np.maximum(((f - r) ** 2).sum(1, keepdims=True), FLOOR)
        share = np.clip(share, 0, 0.01)
        f = (1 - share) * f + share * r
    z = np.log(np.maximum(f, FLOOR))
    if refine:
        z = z - 0.5 * (np.max([_shifted(z, d) for d in range(-16, 17)], axis=0) - z)
        z = z + 0.35 * np.log(softmax(z / 2, axis=0))
    return np.max([_shifted(z, d) - 0.1 * d for d in range(look_ahead + 1)], axis=0)


def code_guesses(q, block, scale, nudge=0.0):
    """Each row's logit as its code tells it, and the likely error. q: [heads][d], block: keys -> [heads][rows or 1]"""
    mean, spread = _half(block.mean(0)), _half(np.maximum(block.std(0), 2**-14))
    x = (block - mean) / spread
    levels = np.clip(np.rint(x * (1 + nudge) / (np.sqrt((x**2).mean(2, keepdims=True)) + FLOOR) + 1.5), 0, 3) - 1.5
    sizes = _half((x**2).sum(2, keepdims=True) / ((levels * x).sum(2, keepdims=True) + FLOOR))

    weights, d = q * np.repeat(spread, len(q) // len(spread), axis=0), q.shape[1]
    units = np.abs(weights).max(1, keepdims=True) / (127 if d <= 160 else 2 * 32767 // (3 * d)) + FLOOR
    guesses = logits(q[None], mean[None], scale) + logits(
        (units * np.rint(weights / units))[None], sizes * levels, scale
    )
    return guesses[0], 0.346 * scale * np.linalg.norm(weights, axis=1, keepdims=True)


class Scout:
    """One step's scouting. q: [heads][d]; `held` ([KV heads][rows]) are the rows that it reads anyway.

    `k` and `v` have the step's rows, and `coded` the last slow step's keys and values. The CPU op is `rough`.
    `nudge` settles a channel that lies so nearly between two levels that float32 may give it either.
    """

    def __init__(self, q, k, v, coded, n_candidates, held, *, rough, scale, softcap=0.0, sinks=None, nudge=0.0):
        self._group, self._v, self._n = len(q) // len(held), v, n_candidates
        self._held = np.repeat(held, self._group, axis=0)
        self._exact = logits(q[None], k, scale, softcap)[0]
        self._sinks = np.full((len(q), 1), -np.inf) if sinks is None else sinks.reshape(-1, 1)

        self._guesses, hopes = np.full((2, *self._exact.shape), -np.inf)
        self._mean_values = np.zeros_like(v)
        for start in range(0, n_candidates, BLOCK):
            keys, values = (each[start : start + BLOCK] for each in coded)
            rows = slice(start, min(start + BLOCK, n_candidates))
            x, doubt = code_guesses(q, keys, scale, nudge)
            x = softcap * np.tanh(x / softcap) if softcap else x
            x = np.where(self._held[:, rows], -np.inf, x[:, : rows.stop - start])
            unranked = np.where(self._held[:, rows], -np.inf, x.max(1, keepdims=True) + 2 * doubt)
            x = _rough(x) if rough else x
            self._guesses[:, rows] = np.where(doubt > 5, -np.inf, x)
            hopes[:, rows] = np.where(doubt > 5, unranked, x + doubt)
            self._mean_values[rows] = _half(values.mean(0))

        self._log_mass = self._log_sum(np.where(self._held, self._exact, self._guesses))
        self.claims = self._by_kv_head(np.exp(np.minimum(hopes - self._log_mass, 20))).max(1)

    def assert_found(self, found, bar):
        """A level or a weight may round the other way in float32."""
        heads, rows = np.indices(found.shape)
        lots = ((rows + 101 * heads + 37 * self._n) * 0x9E3779B9 % 2**32 >> 8) / 2**24
        odds = self.claims / (bar * np.maximum(lots, LEAST_CHANCE))
        assert not found[self._held[:: self._group]].any()
        assert np.sum(np.where(found, odds < 0.95, odds > 1.05)) <= 1 + found.sum() / 200

    def output(self, found, bar):
        x = self._softmax_logits(found, bar)
        values = np.repeat(np.concatenate([self._v, self._mean_values]), self._group, axis=1)
        return np.einsum("hr,rhd->hd", np.exp(x - self._log_sum(x)), values)

    def shares(self, found, bar):
        """Of each row that was read, without its weight."""
        read = self._held | np.repeat(found, self._group, axis=0)
        return read * np.exp(self._exact - self._log_sum(self._softmax_logits(found, bar)))

    def _softmax_logits(self, found, bar):
        """[heads][2 * rows]: the held rows and the found ones with their weights, and then the tail."""
        claims, found = (np.repeat(each, self._group, axis=0) for each in (self.claims, found))
        lifted = self._exact + np.log(np.maximum(bar / (claims + FLOOR), 1))
        lifted = np.maximum(np.minimum(lifted, self._log_mass + np.log(4 * bar)), self._exact)
        read = np.where(self._held, self._exact, np.where(found, lifted, -np.inf))
        tail = np.where(claims < LEAST_CHANCE * bar, self._guesses, -np.inf)
        guessed_read = self._log_sum(
            np.where(self._held, self._exact, np.where(tail > -np.inf, -np.inf, self._guesses))
        )

        return np.hstack([read, tail + np.log(0.5) + np.minimum(self._log_sum(read) - guessed_read, 0)])

    def ladder(self):
        """For a slow step: each bar's rows, missed attention and squared error, summed over the layer."""
        shares = self._by_kv_head(np.where(self._held, 0, np.exp(self._exact - self._log_sum(self._exact))))
        chances = np.minimum(self.claims / BARS[:, None, None], 1)
        read = np.where(chances > LEAST_CHANCE, chances, 0)
        errors = (shares**2).sum(1) * (1 / np.maximum(chances, LEAST_CHANCE) - 1)
        return np.array([read, shares.sum(1) * (1 - read), errors]).sum((2, 3)).T

    def _log_sum(self, x):
        return np.logaddexp.reduce(np.hstack([x, self._sinks]), axis=1, keepdims=True)

    def _by_kv_head(self, x):
        return x.reshape(-1, self._group, x.shape[1])


def choose_bar(ladder, most_rows):
    rows, _, errors = ladder.T
    best = np.argmin((errors + 6e-7 * rows)[:4])
    return next((bar for bar, n in zip(BARS[best:], rows[best:], strict=True) if n <= most_rows), BARS[-1])


def span_grades(q, keys, echo, *, scale):
    """The portable scout's. q: [1][heads][d], keys: the candidates, echo: spans of them -> [KV heads][spans]"""
    codes = keys.reshape(-1, SPAN, *keys.shape[1:]).mean(1)
    is_echo = np.isin(np.arange(len(codes)), echo)
    shares = softmax(logits(q, codes, scale)[0] + is_echo)
    return shares.reshape(keys.shape[1], -1, len(codes)).max(1) + is_echo


def _half(x):
    return x.astype(np.float16).astype(np.float64)


def _rough(x):
    """What a block's logits come to, if exp runs straight from one power of two to the next below the best."""
    bits = (np.maximum(x, -1e30) - np.maximum(x.max(1, keepdims=True), -1e30)) / np.log(2) % 1
    return x + np.log1p(bits) - bits * np.log(2)


def _normalized(x):
    return x / x.sum(-1, keepdims=True)


def _shifted(z, d):
    """[j] is z[j - d], and -inf where there is none."""
    source = np.arange(z.shape[1]) - d
    return np.where((source >= 0) & (source < z.shape[1]), z[:, np.clip(source, 0, z.shape[1] - 1)], -np.inf)


def assert_best(rows, z, k, tolerance):
    """`rows` are each head's k best, but for scores so close to the k-th that float32 cannot order them."""
    assert rows.shape == (len(z), k)
    for chosen, score in zip(rows, z, strict=True):
        assert len(set(chosen)) == k
        assert chosen.min() >= 0
        assert chosen.max() < len(score)
        assert score[chosen].min() >= np.delete(score, chosen).max(initial=-np.inf) - tolerance
