"""The fused steps of an RWKV-7 block in float64 NumPy, in the form that `oracles` describes."""

import numpy as np


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _standardise(x, epsilon):
    """Also returns its own pull-back."""
    deviation = np.sqrt(x.var(-1, keepdims=True) + epsilon)
    z = (x - x.mean(-1, keepdims=True)) / deviation

    def pull_back(dz):
        return (dz - dz.mean(-1, keepdims=True) - z * (dz * z).mean(-1, keepdims=True)) / deviation

    return z, pull_back


def norm_and_mix(
    shares, x, carried, scale, bias, with_standard, update=None, mask=None, reset=None
):
    total = x if update is None else x + update
    mask = np.ones(x.shape[:2], bool) if mask is None else mask
    reset = np.zeros_like(mask) if reset is None else reset
    mixes, last, history = np.zeros((len(shares), *x.shape)), carried.copy(), []
    standard = np.zeros(x.shape)
    for at in zip(*np.nonzero(mask), strict=True):  # Each row's real tokens, in order.
        z, pull_norm = _standardise(total[at], 1e-5)
        current, previous = z * scale + bias, last[at[0]] * (not reset[at])
        mixes[:, *at] = current * (1 - shares) + previous * shares
        last[at[0]], standard[at] = current, z
        history.append((at, z, pull_norm, previous - current))

    def pull_back(dlast, dx, *rest):
        dmixes, dlast, dx = np.array(rest[with_standard:]), dlast.copy(), dx.copy()
        gradients = {"shares": np.zeros(shares.shape), "scale": 0 * scale, "bias": 0 * bias}
        for at, z, pull_norm, change in reversed(history):
            dcurrent = dlast[at[0]] + (dmixes[:, *at] * (1 - shares)).sum(0)
            dlast[at[0]] = (dmixes[:, *at] * shares).sum(0) * (not reset[at])
            dx[at] += pull_norm(dcurrent * scale + (rest[0][at] if with_standard else 0))
            gradients["shares"] += dmixes[:, *at] * change
            gradients["scale"] += dcurrent * z
            gradients["bias"] += dcurrent
        return gradients | {"x": dx, "carried": dlast} | ({} if update is None else {"update": dx})

    return (last, total, *[standard] * with_standard, *mixes), pull_back


def gates(r, k, v, decay, rate, w0, a0, v0, k_k, k_a, r_k, v_first=None, blend=None, mask=None):
    strongest = -np.exp(-0.5) * (1 if mask is None else mask[..., None, None])
    decay, rate = _sigmoid(w0 + decay), _sigmoid(a0 + rate)
    share, gap = (0, 0 * v) if blend is None else (_sigmoid(v0 + blend), v_first - v)
    norm = np.maximum(np.linalg.norm(k * k_k, axis=-1, keepdims=True), 1e-12)
    unit, boost = k * k_k / norm, 1 + (rate - 1) * k_a

    def pull_back(dr, dw, dk, dv, da, db, dbonus, dscore):
        dscore, dunit, dv = dscore[..., None], db * rate - da, dv + dbonus
        dk = dk + dscore * r * r_k
        dkey = (dunit - unit * (dunit * unit).sum(-1, keepdims=True)) / norm
        each = {
            "r": dr + dscore * k * boost * r_k,
            "k": dk * boost + dkey * k_k,
            "v": dv * (1 - share),
            "decay": dw * strongest * decay * (1 - decay),
            "rate": (db * unit + dk * k * k_a) * rate * (1 - rate),
        }
        shared = {
            "w0": each["decay"],
            "a0": each["rate"],
            "v0": dv * gap * share * (1 - share),
            "k_k": dkey * k,
            "k_a": dk * k * (rate - 1),
            "r_k": dscore * r * k * boost,
        }
        if blend is not None:
            each |= {"v_first": dv * share, "blend": shared["v0"]}
        return each | {name: x.sum((0, 1)) for name, x in shared.items()}

    score, value = (r * k * boost * r_k).sum(-1), v + gap * share
    return (r, strongest * decay, k * boost, value, -unit, unit * rate, value, score), pull_back


def output(y, v, gate, score, scale, bias):
    z, pull_norm = _standardise(y, 64e-5)
    ungated = z * scale + bias + score[..., None] * v

    def pull_back(dout):
        d = dout * gate
        return {
            "y": pull_norm(d * scale),
            "v": d * score[..., None],
            "gate": dout * ungated,
            "score": (d * v).sum(-1),
            "scale": (d * z).sum((0, 1)),
            "bias": d.sum((0, 1)),
        }

    return (ungated * gate,), pull_back


def factored_output(y, hidden, matrix, **others):
    results, pull_output = output(y, gate=(hidden @ matrix).reshape(y.shape), **others)

    def pull_back(dout):
        gradients = pull_output(dout)
        dgate = gradients.pop("gate").reshape(*hidden.shape[:2], -1)
        dmatrix = np.tensordot(hidden, dgate, ((0, 1), (0, 1)))
        return gradients | {"hidden": dgate @ matrix.T, "matrix": dmatrix}

    return results, pull_back


def products(x, plain, for_tanh, for_sigmoid):
    """Each matrix meets another multiple of x."""
    inputs = {"plain": x, "for_tanh": 2 * x, "for_sigmoid": -x}
    matrices = {"plain": plain, "for_tanh": for_tanh, "for_sigmoid": for_sigmoid}
    tanh, sigmoid = np.tanh(2 * x @ for_tanh), _sigmoid(-x @ for_sigmoid)

    def pull_back(first, second, third):
        each = first, second * (1 - tanh**2), third * sigmoid * (1 - sigmoid)
        d = dict(zip(inputs, each, strict=True))
        dx = sum(c * d[name] @ matrices[name].T for c, name in zip((1, 2, -1), d, strict=True))
        return {name: np.tensordot(inputs[name], d[name], ((0, 1), (0, 1))) for name in d} | {
            "x": dx
        }

    return (x @ plain, tanh, sigmoid), pull_back
