"""The op, the Selector and the scout in float64 NumPy, written for reading. docs/architecture.md has the formulas."""

import numpy as np

FLOOR = 1e-30
SPAN = 8  # rows that the portable scout grades together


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


def scout_guesses(q, keys, n_candidates, *, scale, softcap=0.0, cuda=False):
    """Each row's logit as its code tells it, the hope for its block, and the worth of one unit of a rounded weight.

    q: [heads][d], keys: all the rows at the last slow step -> [heads][rows up to n_candidates] twice, [heads]
    """
    blocks = [keys[start : start + 256] for start in range(0, n_candidates, 256)]
    means = np.concatenate([np.broadcast_to(block.mean(0), block.shape) for block in blocks])[:n_candidates]
    spread = np.mean([np.abs(block - block.mean(0)).mean(0) for block in blocks], axis=0)
    signs = np.where(keys[:n_candidates] > means, 1.0, -1.0)

    weights = scale * q * np.repeat(spread, len(q) // keys.shape[1], axis=0)
    norms = np.linalg.norm(weights, axis=1, keepdims=True)
    if cuda:
        units = np.abs(weights).max(1, keepdims=True) / 15
    else:
        weights = weights * (np.abs(weights) > 0.4 * np.abs(weights).mean(1, keepdims=True))
        units = np.abs(weights).sum(1, keepdims=True) / 240
        while (over := np.abs(np.rint(weights / units)).sum(1) > 255).any():
            units[over] /= 0.9
    rounded = units * np.clip(np.rint(weights / units), -127, 127)

    centres = logits(q[None], means, scale)[0]
    x = np.array([centres + logits(rounded[None], signs, 1)[0] + 1.2 * norms, centres + 7 * norms])
    return *(softcap * np.tanh(x / softcap) if softcap else x), units


def span_grades(q, keys, echo, *, scale):
    """The portable scout's. q: [1][heads][d], keys: the candidates, echo: spans of them -> [KV heads][spans]"""
    codes = keys.reshape(-1, SPAN, *keys.shape[1:]).mean(1)
    is_echo = np.isin(np.arange(len(codes)), echo)
    shares = softmax(logits(q, codes, scale)[0] + is_echo)
    return shares.reshape(keys.shape[1], -1, len(codes)).max(1) + is_echo


def need(lost):
    """From the share of a head's attention that went to candidates that are not selected."""
    return 0.05 + np.sqrt(lost)


def scout_grades(guesses, held_logits):
    """The logarithm of a guessed share of the held rows' attention, from -12 to 4. Other rows' logits are -inf."""
    return np.clip(guesses - np.logaddexp.reduce(held_logits, axis=1)[:, None], -12, 4 - 1 / 16)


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


def assert_best_guesses(
    q,
    keys,
    n_coded,
    n_candidates,
    held,
    found,
    *,
    n_scout,
    scale,
    softcap=0.0,
    sinks=None,
    coded=None,
    share=1,
    cuda=False,
):
    """One bar parts the rows `found` from the other candidates, in all heads. Both masks are [KV heads][rows].

    The codes are those of the first `n_coded` rows of `coded`, which are the keys unless given. `share` is the layer's
    need over the mean layer's.
    """
    assert not (found & held).any()
    coded = keys if coded is None else coded
    guesses, hopes, units = scout_guesses(q, coded[:n_coded], n_candidates, scale=scale, softcap=softcap, cuda=cuda)
    x = logits(q[None], keys[: held.shape[1]], scale, softcap)[0]
    x = np.where(np.repeat(held, len(q) // len(held), axis=0), x, -np.inf)
    x = x if sinks is None else np.column_stack([x, sinks.ravel()])
    guesses, hopes = scout_grades(guesses, x), scout_grades(hopes, x)

    # Queries look into the blocks of the highest hopes. Those within a grade or so of the bar may go either way.
    ranked = np.sort(hopes[:, ::256], axis=None)[::-1]
    n_looks = round(0.135 * np.sqrt(share * hopes[:, ::256].shape[1] * max(n_scout, 256)) * len(q))
    bar = -np.inf if cuda else max(ranked[n_looks] if n_looks < len(ranked) else -12, -12)  # CUDA looks into all
    at_most, at_least = (
        np.where(hopes > bar + margin, guesses, -12).reshape(len(held), -1, n_candidates).max(1)
        for margin in (-0.13, 0.13)
    )
    found, passed_over = found[:, :n_candidates], ~(found | held)[:, :n_candidates]
    # A weight may round the other way in float32.
    assert at_most[found].min(initial=4) >= at_least[passed_over].max(initial=-12) - 0.01 - 2 * units.max()
