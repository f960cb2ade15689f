"""The ops as float64 NumPy loops, with hand-derived gradients. Nothing here uses the library.

An oracle takes the op's keyword arguments and returns its outputs and a function from their
cotangents to the gradients, by argument name.
"""

import numpy as np

_WKV7_INPUTS = ("r", "log_decay", "k", "v", "a", "b")


def wkv7(r, log_decay, k, v, a, b, state=None, mask=None, reset=None):
    batch, time, heads, size = r.shape
    mask = np.ones((batch, time), bool) if mask is None else mask
    reset = np.zeros((batch, time), bool) if reset is None else reset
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
        named = dict(zip(_WKV7_INPUTS, gradients, strict=True))
        if state is not None:
            named["state"] = dstate if len(state) == batch else dstate.sum(0, keepdims=True)
        return named

    return (y, final), pull_back


def step_of(sequence):
    """The oracle of a step, with or without slots, from that of the sequence."""

    def step(state=None, slots=None, reset=None, **inputs):
        active = None if slots is None else (slots >= 0) & (slots < len(state))

        def gather(pool):
            rows = np.zeros((len(slots), *pool.shape[1:]))
            rows[active] = pool[slots[active]]
            return rows

        def scatter(rows, pool):
            pool = pool.copy()
            pool[slots[active]] = rows[active]
            return pool

        tokens = inputs | {"reset": reset, "mask": active}
        tokens = {name: x[:, None] for name, x in tokens.items() if x is not None}
        (y, final), pull_sequence = sequence(
            **tokens, state=state if slots is None else gather(state)
        )

        def pull_back(dy, dfinal):
            gradients = pull_sequence(dy[:, None], dfinal if slots is None else gather(dfinal))
            if slots is not None:
                gradients["state"] = scatter(gradients["state"], dfinal)
            return gradients | {name: gradients[name][:, 0] for name in inputs}

        return (y[:, 0], final if slots is None else scatter(final, state)), pull_back

    return step


def _read(matrix, vector):
    return (vector[..., None, :] @ matrix)[..., 0, :]


def _outer(column, row):
    return column[..., :, None] * row[..., None, :]
