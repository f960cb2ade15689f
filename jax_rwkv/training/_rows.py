"""Checks a batch on the host, and deals its rows out to devices and processes."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_rwkv import sharding
from jax_rwkv.data import Batch
from jax_rwkv.tokenizer import END_OF_TEXT
from jax_rwkv.training._loss import check_padding


def complete(batch: Batch | ArrayLike, vocab_size: int) -> Batch:
    """Checks `batch`, and spells out what it leaves to the defaults of `loss`."""
    tokens, weights, resets = batch if isinstance(batch, Batch) else (batch, None, None)
    tokens = np.asarray(tokens)
    if tokens.dtype.kind not in "iu":
        raise TypeError(f"Trainer: tokens must be integer ids; got {tokens.dtype}.")
    if tokens.ndim != 2 or tokens.shape[1] < 2:
        raise ValueError(f"Trainer: tokens must be [B, T + 1], with T from 1; got {tokens.shape}.")
    if (largest := int(tokens.max(initial=0))) >= vocab_size:
        raise ValueError(f"Trainer: token ids must be in 0..{vocab_size - 1}; got {largest}.")
    check_padding("Trainer", tokens)
    scored, tokens = tokens[:, 1:] >= 0, np.maximum(tokens, END_OF_TEXT).astype(np.int32)
    for name, given in (("weights", weights), ("resets", resets)):
        if given is not None and np.shape(given) != scored.shape:
            raise ValueError(
                f"Trainer: {name} must be [B, T] = {scored.shape} to match tokens; "
                f"got {np.shape(given)}."
            )
    weights = np.asarray(scored if weights is None else weights, np.float32)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("Trainer: weights must be finite and not negative.")
    if resets is None:
        resets = tokens[:, :-1] == END_OF_TEXT
        resets[:, 0] = False  # It would erase a tuned state.
    return Batch(tokens, weights * scored, np.asarray(resets))


def mesh_of(tree: Any) -> Mesh | None:
    layouts = (getattr(x, "sharding", None) for x in jax.tree.leaves(tree))
    meshes = (layout.mesh for layout in layouts if isinstance(layout, NamedSharding))
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.size > 1), None)


class Rows:
    """Processes that hold the same rows, as those along "model" do, have the same share."""

    def __init__(self, mesh: Mesh | None) -> None:
        self._mesh, self.share, self.parts = mesh, (0, 1), 1
        if mesh is None:
            return
        axes = sharding.row_axes(mesh)
        self.parts = math.prod(mesh.shape[axis] for axis in axes)
        places: Any = NamedSharding(mesh, PartitionSpec(axes)).devices_indices_map((self.parts,))
        held: dict[int, set[int]] = {}
        for device, (part,) in places.items():
            held.setdefault(device.process_index, set()).add(part.start or 0)
        shares = sorted({tuple(sorted(parts)) for parts in held.values()})
        if any(len(share) * len(shares) != self.parts for share in shares):
            raise ValueError(
                f"The mesh {dict(mesh.shape)} does not split rows evenly among the processes."
            )
        self.share = shares.index(tuple(sorted(held[jax.process_index()]))), len(shares)

    def place(self, rows: Any, pieces: int = 1) -> Any:
        """This process's [B, ...] as everyone's [pieces, B / pieces, ...].

        Rows of zeros, which weigh nothing, make any batch divide evenly.
        """

        def in_pieces(x: np.ndarray) -> np.ndarray:
            missing = -len(x) % (pieces * self.parts // self.share[1])
            x = np.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(pieces, len(x) // pieces, *x.shape[1:])

        rows = jax.tree.map(in_pieces, rows)
        if self._mesh is None:
            return rows
        layout = NamedSharding(self._mesh, PartitionSpec(None, sharding.row_axes(self._mesh)))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(layout, x), rows)
