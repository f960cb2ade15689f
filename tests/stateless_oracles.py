"""mm8, rope and mHC in float64 NumPy, in the form that `oracles` describes."""

import numpy as np


def _total(x, axes):
    """Sums all but the last `axes` axes."""
    return x.sum(tuple(range(x.ndim - axes)))


def mm8(x, values, mx, rx, my, ry):
    levels = values + 0.5
    weight = levels * np.outer(ry, rx) + np.add.outer(my, mx)

    def pull_back(dy):
        rows = range(x.ndim - 1)
        dweight = np.tensordot(x, dy, (rows, rows))
        return {
            "x": dy @ weight.T,
            "mx": dweight.sum(0),
            "rx": ry @ (dweight * levels),
            "my": dweight.sum(1),
            "ry": (dweight * levels) @ rx,
        }

    return (x @ weight,), pull_back


def rope(x, positions=None, base=10000.0, rotary_dim=None, interleaved=False):
    positions = np.arange(x.shape[1]) if positions is None else positions
    dim = rotary_dim or x.shape[-1]

    def turn(x, sign):
        y = x.copy()
        for j in range(dim // 2):
            p, q = (2 * j, 2 * j + 1) if interleaved else (j, j + dim // 2)
            angle = sign * base ** (-2 * j / dim) * positions[..., None]
            turned = (x[..., p] + 1j * x[..., q]) * np.exp(1j * angle)
            y[..., p], y[..., q] = turned.real, turned.imag
        return y

    return (turn(x, 1),), lambda dy: {"x": turn(dy, -1)}


def sinkhorn_knopp(logits, num_iters=20, eps=1e-8):
    start = p = np.exp(logits - logits.max(-1, keepdims=True))
    steps = []
    for step, axis in enumerate([-1, -2] * num_iters):
        divisor = p.sum(axis, keepdims=True) + (eps if step else 0)
        p = p / divisor
        steps.append((axis, divisor, p))

    def pull_back(dp):
        for axis, divisor, p in reversed(steps):
            dp = (dp - (dp * p).sum(axis, keepdims=True)) / divisor
        return {"logits": dp * start}

    return (p,), pull_back


def rmsnorm(x, eps=1e-5):
    rms = np.sqrt((x * x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + eps)

    def pull_back(dy):
        return {"x": dy / rms - x * (x * dy).sum(-1, keepdims=True) / x.shape[-1] / rms**3}

    return (x / rms,), pull_back


def stream_aggregate(x, h_pre):
    def pull_back(dy):
        return {"x": h_pre[..., None] * dy[..., None, :], "h_pre": (x * dy[..., None, :]).sum(-1)}

    return ((h_pre[..., None] * x).sum(-2),), pull_back


def stream_distribute(y, h_post):
    def pull_back(dx):
        return {"y": (h_post[..., None] * dx).sum(-2), "h_post": (dx * y[..., None, :]).sum(-1)}

    return (h_post[..., None] * y[..., None, :],), pull_back


def stream_mix(x, h_res):
    return (h_res @ x,), lambda d: {"x": h_res.mT @ d, "h_res": _total(d @ x.mT, h_res.ndim)}


def pre_op(x, h_pre_raw, h_post_raw, h_res_raw):
    pre, post = (1 / (1 + np.exp(-raw)) for raw in (h_pre_raw, h_post_raw))
    (y,), pull_aggregate = stream_aggregate(x, pre)
    (res,), pull_sinkhorn = sinkhorn_knopp(h_res_raw.reshape(*pre.shape, pre.shape[-1]))

    def pull_back(dy, dpost, dres):
        through = pull_aggregate(dy)
        return {
            "x": through["x"],
            "h_pre_raw": through["h_pre"] * pre * (1 - pre),
            "h_post_raw": 2 * dpost * post * (1 - post),
            "h_res_raw": pull_sinkhorn(dres)["logits"].reshape(h_res_raw.shape),
        }

    return (y, 2 * post, res), pull_back


def post_op(y, x, h_post, h_res):
    (mixed,), pull_mix = stream_mix(x, h_res)
    (spread,), pull_distribute = stream_distribute(y, h_post)
    return (mixed + spread,), lambda d: pull_mix(d) | pull_distribute(d)
