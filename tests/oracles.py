"""The ops as float64 NumPy loops, with hand-derived gradients. Nothing here uses the library.

An oracle takes the op's keyword arguments and returns its outputs and a function from their
cotangents to the gradients, by argument name.
"""

import numpy as np

_WKV7_INPUTS = ("r", "log_decay", "k", "v", "a", "b")


def wkv7(r, log_decay, k, v, a, b, state=None, mask=None, reset=None):
    batch, time, heads, size = r.shape
    mask, reset = _flags(mask, reset, batch, time)
    final = np.zeros((batch, heads, size, size)) + (0 if state is None else state)
    decay, y, history = np.exp(log_decay), np.zeros(r.shape), []
    for at in zip(*np.nonzero(mask), strict=True):  # Each row's real tokens, in order.
        old = np.zeros(final.shape[1:]) if reset[at] else final[at[0]].copy()
        read = _read(old, a[at])
        final[at[0]] = decay[at][..., None] * old + _outer(b[at], read) + _outer(k[at], v[at])
        y[at] = _read(final[at[0]], r[at])
        history.append((at, old, read))

    def pull_back(dy, dfinal):
        dr, dw, dk, dv, da, db = gradients = np.zeros((6, *r.shape))
        dstate = dfinal.copy()
        for at, old, read in reversed(history):
            decayed = decay[at][..., None] * old
            dr[at] = _read((decayed + _outer(b[at], read) + _outer(k[at], v[at])).mT, dy[at])
            dnew = dstate[at[0]] + _outer(r[at], dy[at])
            dw[at] = (dnew * decayed).sum(-1)
            dk[at], dv[at] = _read(dnew.mT, v[at]), _read(dnew, k[at])
            db[at], dread = _read(dnew.mT, read), _read(dnew, b[at])
            da[at] = _read(old.mT, dread)
            dstate[at[0]] = 0 if reset[at] else decay[at][..., None] * dnew + _outer(a[at], dread)
        return dict(zip(_WKV7_INPUTS, gradients, strict=True)) | _state_gradient(state, dstate)

    return (y, final), pull_back


def wkv6(r, log_decay, k, v, u, state=None, mask=None, reset=None):
    """WKV-5 too, if `log_decay` is [H, N]."""
    batch, time, heads, size = r.shape
    mask, reset = _flags(mask, reset, batch, time)
    final = np.zeros((batch, heads, size, size)) + (0 if state is None else state)
    decay, y, history = np.broadcast_to(np.exp(log_decay), r.shape), np.zeros(r.shape), []
    for at in zip(*np.nonzero(mask), strict=True):
        old = np.zeros(final.shape[1:]) if reset[at] else final[at[0]].copy()
        y[at] = _read(old + _outer(u * k[at], v[at]), r[at])
        final[at[0]] = decay[at][..., None] * old + _outer(k[at], v[at])
        history.append((at, old))

    def pull_back(dy, dfinal):
        dr, dw, dk, dv = np.zeros((4, *r.shape))
        du, dstate = np.zeros(u.shape), dfinal.copy()
        for at, old in reversed(history):
            dnew, dseen = dstate[at[0]], _outer(r[at], dy[at])
            dwritten = dnew + u[..., None] * dseen
            dr[at] = _read((old + _outer(u * k[at], v[at])).mT, dy[at])
            dw[at] = decay[at] * (dnew * old).sum(-1)
            dk[at], dv[at] = _read(dwritten.mT, v[at]), _read(dwritten, k[at])
            du += k[at] * _read(dseen.mT, v[at])
            dstate[at[0]] = 0 if reset[at] else decay[at][..., None] * dnew + dseen
        dw = dw if log_decay.ndim == 4 else dw.sum((0, 1))
        return {"r": dr, "log_decay": dw, "k": dk, "v": dv, "u": du} | _state_gradient(
            state, dstate
        )

    return (y, final), pull_back


def wkv4(log_decay, k, v, u, state=None, mask=None, reset=None):
    """Keeps the plain sums p and q, which float64 holds for |k| up to about 350."""
    batch, time, channels = k.shape
    mask, reset = _flags(mask, reset, batch, time)
    empty = np.array([[0], [0], [-1e38]]) * np.ones(channels)
    entry = np.broadcast_to(empty if state is None else state, (batch, 3, channels))
    decay, y, final, histories = np.exp(log_decay), np.zeros(k.shape), entry.copy(), {}
    for row in np.flatnonzero(mask.any(-1)):
        (p, q), m = entry[row, :2] * np.exp(entry[row, 2]), entry[row, 2]
        histories[row] = []
        for at in ((row, t) for t in np.flatnonzero(mask[row])):
            p, q, m = empty if reset[at] else (p, q, m)
            histories[row].append((at, p, q, m))
            key, own = np.exp(k[at]), np.exp(u + k[at])
            y[at] = (p + own * v[at]) / (q + own)
            p, q, m = decay * p + key * v[at], decay * q + key, np.maximum(m + log_decay, k[at])
        final[row] = p * np.exp(-m), q * np.exp(-m), m

    def pull_back(dy, dfinal):
        (dw, du), (dk, dv) = np.zeros((2, channels)), np.zeros((2, *k.shape))
        dstate = dfinal.copy()
        for row, history in histories.items():
            dp, dq = dfinal[row, :2] * np.exp(-final[row, 2])
            dm = dfinal[row, 2] - (dfinal[row, :2] * final[row, :2]).sum(0)
            for at, p, q, m in reversed(history):
                key, own = np.exp(k[at]), np.exp(u + k[at])
                dtop = dy[at] / (q + own)
                down = dtop * own * ((v[at] * q - p) / (q + own))
                dolder = dm * (1 + np.sign(m + log_decay - k[at])) / 2  # A tie is split evenly.
                dk[at] = down + key * (dp * v[at] + dq) + dm - dolder
                dv[at] = dtop * own + key * dp
                du += down
                dw += decay * (dp * p + dq * q) + dolder
                dp, dq, dm = decay * dp + dtop, decay * dq - dtop * y[at], dolder
                if reset[at]:
                    dp, dq, dm = np.zeros((3, channels))
            scale = np.exp(m)  # p, q and m are now those before the first token.
            dstate[row] = dp * scale, dq * scale, dm + dp * p + dq * q
        return {"log_decay": dw, "k": dk, "v": dv, "u": du} | _state_gradient(state, dstate)

    return (y, final), pull_back


def delta_rule(
    q, k, v, beta, log_decay=None, state=None, mask=None, reset=None, scale=None, normalize=False
):
    (batch, time, heads, _), (groups, size) = v.shape, k.shape[2:]
    mask, reset = _flags(mask, reset, batch, time)
    scale = size**-0.5 if scale is None else scale
    group_of = np.arange(heads) * groups // max(heads, 1)
    lengths = [np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) if normalize else 1 for x in (q, k)]
    units = q / lengths[0], k / lengths[1]
    query, key = scale * units[0][:, :, group_of], units[1][:, :, group_of]
    w = np.zeros(beta.shape) if log_decay is None else log_decay
    decay = np.exp(w if w.ndim == 4 else w[..., None])
    final = np.zeros((batch, heads, size, v.shape[-1])) + (0 if state is None else state)
    y, history = np.zeros(v.shape), []
    for at in zip(*np.nonzero(mask), strict=True):
        decayed = decay[at][..., None] * (np.zeros(final.shape[1:]) if reset[at] else final[at[0]])
        error = v[at] - _read(decayed, key[at])
        final[at[0]] = decayed + _outer(key[at], beta[at][:, None] * error)
        y[at] = _read(final[at[0]], query[at])
        history.append((at, decayed, error))

    def pull_back(dy, dfinal):
        (dq, dk, dw), dv, dbeta = np.zeros((3, *key.shape)), np.zeros(v.shape), np.zeros(beta.shape)
        dstate = dfinal.copy()
        for at, decayed, error in reversed(history):
            written = beta[at][:, None] * error
            dq[at] = scale * _read((decayed + _outer(key[at], written)).mT, dy[at])
            dnew = dstate[at[0]] + _outer(query[at], dy[at])
            dwritten = _read(dnew, key[at])
            dbeta[at], dv[at] = (dwritten * error).sum(-1), beta[at][:, None] * dwritten
            dk[at] = _read(dnew.mT, written) - _read(decayed.mT, dv[at])
            ddecayed = dnew - _outer(key[at], dv[at])
            dw[at] = (ddecayed * decayed).sum(-1)
            dstate[at[0]] = 0 if reset[at] else decay[at][..., None] * ddecayed
        gradients = {"v": dv, "beta": dbeta} | _state_gradient(state, dstate)
        for name, by_head, unit, length in zip("qk", (dq, dk), units, lengths, strict=True):
            d = np.zeros(unit.shape)
            np.add.at(d, np.s_[:, :, group_of], by_head)
            along = (d * unit).sum(-1, keepdims=True) if normalize else 0
            gradients[name] = np.where(mask[..., None, None], (d - along * unit) / length, 0)
        if log_decay is not None:
            gradients["log_decay"] = dw if log_decay.ndim == 4 else dw.sum(-1)
        return gradients

    return (y, final), pull_back


def step_of(sequence, shared=()):
    """The oracle of a step, with or without slots. The inputs `shared` have no batch axis."""

    def step(state=None, slots=None, reset=None, **inputs):
        options = {name: inputs.pop(name) for name in ("scale", "normalize") if name in inputs}
        active = None if slots is None else (slots >= 0) & (slots < len(state))

        def gather(pool):
            rows = np.zeros((len(slots), *pool.shape[1:]))
            rows[active] = pool[slots[active]]
            return rows

        def scatter(rows, pool):
            pool = pool.copy()
            pool[slots[active]] = rows[active]
            return pool

        parameters = {name: inputs.pop(name) for name in shared}
        tokens = inputs | {"reset": reset, "mask": active}
        tokens = {name: x[:, None] for name, x in tokens.items() if x is not None}
        (y, final), pull_sequence = sequence(
            **tokens, **parameters, **options, state=state if slots is None else gather(state)
        )

        def pull_back(dy, dfinal):
            gradients = pull_sequence(dy[:, None], dfinal if slots is None else gather(dfinal))
            if slots is not None:
                gradients["state"] = scatter(gradients["state"], dfinal)
            return gradients | {name: gradients[name][:, 0] for name in inputs}

        return (y[:, 0], final if slots is None else scatter(final, state)), pull_back

    return step


def _flags(mask, reset, *shape):
    return (
        np.ones(shape, bool) if mask is None else mask,
        np.zeros(shape, bool) if reset is None else reset,
    )


def _state_gradient(state, by_row):
    if state is None:
        return {}
    return {"state": by_row if len(state) == len(by_row) else by_row.sum(0, keepdims=True)}


def _read(matrix, vector):
    return (vector[..., None, :] @ matrix)[..., 0, :]


def _outer(column, row):
    return column[..., :, None] * row[..., None, :]
