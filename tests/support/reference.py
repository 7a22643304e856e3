"""The op and the Selector in float64 NumPy, written for reading. docs/architecture.md has the formulas."""

import numpy as np

FLOOR = 1e-30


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
