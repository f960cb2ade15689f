"""Small files that change a model: tuned states and LoRA, as RWKV-PEFT and peft write them."""

import math
import re
import warnings
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jax_rwkv.checkpoint import _limits, _notes
from jax_rwkv.checkpoint._rounding import cast
from jax_rwkv.checkpoint._slots import Slots, is_state
from jax_rwkv.checkpoint._sources import Source
from jax_rwkv.checkpoint._tensors import (
    BadCheckpointError,
    Content,
    LazyTensor,
    Tensors,
    in_memory,
    some,
)

DOWN, UP = ".lora_A", ".lora_B"
PEFT_SETTINGS = "adapter_config.json"
# By a pattern in the names of their tensors, or in peft's settings.
OTHER_METHODS = {
    "PiSSA": r"pissa|init_lora",
    "DiSHA": r"\b(disha|bone|miss|gbmm)(\b|_)",
    "DoRA": r"lora_magnitude_vector",
}
PISSA_START = re.compile(r"init_(pissa|lora).*\.pth")
START_FILE = "start file"
# peft's other ways to start a LoRA change the base weights, which the adapter does not hold.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class LoRA(NamedTuple):
    """Adds `scale * up @ down` to an [out, in] matrix. The factors are float32."""

    down: np.ndarray
    up: np.ndarray
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)

    def joined(self, other: "LoRA") -> "LoRA":
        down = np.concatenate([self.down, other.down])
        up = np.concatenate([self.scale * self.up, other.scale * other.up], axis=1)
        return LoRA(down, up, len(down))

    def merged_into(self, matrix: LazyTensor) -> LazyTensor:
        def read_rows(rows: slice) -> np.ndarray:
            change: np.ndarray = self.scale * self.up[rows] @ self.down
            change += matrix.read_rows(rows).astype(np.float32)
            return change

        return LazyTensor(matrix.shape, np.dtype(np.float32), read_rows)


def _is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def is_adapter(tensors: Tensors) -> bool:
    is_model = "blocks.0.att.key.weight" in tensors
    return not is_model and any(is_state(name) or _is_factor(name) for name in tensors)


def _refuse(method: str, why: str = "") -> BadCheckpointError:
    return BadCheckpointError(
        f"its method is {method}{why}; only states and plain LoRA are supported. Merge it with "
        "the tool that trained it, and load the result."
    )


def read_settings(source: Source, file_name: str) -> Mapping[str, Any]:
    """What lies beside an adapter: peft's settings, or the file that PiSSA starts from."""
    folder = PurePosixPath(source.named or "").parent
    beside = [
        path.name for path in map(PurePosixPath, source.list_names()) if path.parent == folder
    ]
    if file_name.startswith("adapter_model.") and PEFT_SETTINGS in beside:
        return _limits.read_json(source.fetch(str(folder / PEFT_SETTINGS)))
    start = next(filter(PISSA_START.fullmatch, beside), None)
    return {START_FILE: start} if start else {}


def check_kind(content: Content, settings: Mapping[str, Any]) -> None:
    tensors, is_ours = content.tensors, _notes.FORMAT in content.notes
    kind, start = settings.get("peft_type", "LORA"), settings.get("init_lora_weights")
    for method, pattern in OTHER_METHODS.items():
        if any(map(re.compile(pattern, re.IGNORECASE).search, [f"{kind} {start}", *tensors])):
            raise _refuse(method)
    if START_FILE in settings and not is_ours and any(map(_is_factor, tensors)):
        raise _refuse("PiSSA", f", to judge by the {settings[START_FILE]} beside it")
    if kind != "LORA" or start not in PLAIN_STARTS:
        raise _refuse(f"{start if kind == 'LORA' else kind!s:.40}")
    if settings.get("alpha_pattern"):
        raise BadCheckpointError(f"its {PEFT_SETTINGS} has an alpha_pattern, which is unsupported.")
    if "blocks.0.att.key.weight" in tensors and "emb.weight" in tensors:
        raise BadCheckpointError("it is a whole model. Load it as the model, not as an adapter.")
    if not any(is_state(name) or _is_factor(name) for name in tensors):
        raise BadCheckpointError(
            f"it holds neither a state nor LoRA's factors, but {some(tensors) or 'nothing'}."
        )


def _choose_alpha(label: str, stored: Any, given: float | None) -> float:
    if stored is None:
        if given is None:
            raise BadCheckpointError(
                "it does not record LoRA's alpha. Give the one that it was trained with, as "
                "lora_alpha= or --lora-alpha. RWKV-PEFT's default is 32."
            )
        return given
    try:
        alpha = float(stored)
    except (ValueError, TypeError, OverflowError):
        alpha = math.nan
    if not 0 < alpha < math.inf:
        raise BadCheckpointError(f"its lora_alpha must be positive; got {stored!s:.40}.")
    if given not in (None, alpha):
        warnings.warn(f"{label} was trained with alpha {alpha:g}, not {given:g}.", stacklevel=2)
    return given or alpha


def others(tensors: Tensors) -> Tensors:
    """The states, and the tensors that were trained whole. They replace the model's."""
    return {name: tensor for name, tensor in tensors.items() if not _is_factor(name)}


def read_loras(
    label: str, content: Content, settings: Mapping[str, Any], slots: Slots, alpha: float | None
) -> dict[str, LoRA]:
    """By the official name of the matrix that each adds to."""
    tensors, loras = content.tensors, {}
    layers = sorted({name.rpartition(".")[0] for name in tensors if _is_factor(name)})
    if not layers:
        return {}
    alpha = _choose_alpha(label, settings.get("lora_alpha", content.notes.get(_notes.ALPHA)), alpha)
    for layer in layers:
        matrix, names = f"{layer}.weight", (layer + DOWN, layer + UP)
        if missing := set(names) - tensors.keys():
            raise BadCheckpointError(f"it lacks the tensor {some(missing)}.")
        if matrix not in slots or not slots[matrix].is_linear:
            raise BadCheckpointError(f"it adapts {layer}, which is no linear layer of the model.")
        (rows, columns), shapes = slots[matrix].shape, [tensors[name].shape for name in names]
        rank = shapes[0][:1]
        if shapes != [(*rank, columns), (rows, *rank)] or not rank:
            raise BadCheckpointError(
                f"the factors of {layer} must have shapes (rank, {columns}) and ({rows}, rank) to "
                f"match the model; got {shapes[0]} and {shapes[1]}."
            )
        down, up = (cast(name, tensors[name], np.float32, False).read() for name in names)
        # Rank-stabilised LoRA divides by the root of the rank.
        loras[matrix] = LoRA(
            down, up, alpha * (rank[0] ** 0.5 if settings.get("use_rslora") else 1)
        )
    return loras


def content_of(loras: Mapping[str, LoRA], replaced: Tensors) -> Content:
    """An adapter's file. It has one alpha, so a layer with another gets its factor scaled."""
    alpha, tensors = next((lora.alpha for lora in loras.values()), None), dict(replaced)
    for matrix, lora in loras.items():
        layer = matrix.removesuffix(".weight")
        tensors[layer + DOWN] = in_memory(lora.down)
        tensors[layer + UP] = in_memory(lora.up * (lora.alpha / (alpha or lora.alpha)))
    return Content(tensors, _notes.stamped({_notes.ALPHA: repr(float(alpha))} if alpha else {}))
