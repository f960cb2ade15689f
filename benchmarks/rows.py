"""What is timed. A row is one call of an op; a group is a set of rows to ask for by name."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Row:
    shape: tuple[int, ...]  # (B, T, H, N) for a sequence, (B, H, N) for a step.
    variant: str = ""
    dtype: str = "bfloat16"
    decay_dtype: str | None = None
    implementation: Literal["cuda", "xla", "reference"] = "cuda"
    document_length: int | None = None  # The mean distance between resets; also adds padding.
    pool_factor: int | None = None  # A step through slots, in a pool this many times the batch.

    @property
    def op(self) -> str:
        return "wkv7" if len(self.shape) == 4 else "wkv7_step"

    @property
    def name(self) -> str:
        return f"{self.op} {self.shape} {self.variant}".strip()

    def tiny(self) -> "Row":
        """The same row at a size that shows only whether the benchmark runs."""
        shape = (2, 24, 1, 64) if self.op == "wkv7" else (2, 1, 64)
        return dataclasses.replace(self, shape=shape, document_length=self.document_length and 10)


LARGE = (8, 4096, 64, 64)
STEP = (256, 64, 64)

GROUPS = {
    "shapes": [
        Row(LARGE),
        Row((4, 4096, 32, 64)),
        Row((16, 512, 12, 64)),
        Row((1, 32768, 32, 64)),
        Row((8, 4096, 32, 128)),
    ],
    "step": [Row(STEP), Row(STEP, "slots", pool_factor=4)],
    "variants": [
        Row(LARGE, "mask and reset", document_length=500),
        Row((8, 4091, 64, 64), "ragged"),
        Row(LARGE, "float16", dtype="float16"),
        Row(LARGE, "float32", dtype="float32"),
        Row(LARGE, "float32 log_decay", decay_dtype="float32"),
    ],
    "long": [Row((1, time, 32, 64), "long") for time in (81_920, 163_840, 327_680)],
    "xla": [Row(LARGE, "xla", implementation="xla"), Row(STEP, "xla", implementation="xla")],
    "scan": [Row(LARGE, "token scan", implementation="reference")],
}
DEFAULT_GROUPS = ("shapes", "step", "variants")

# Peers that are not on PyPI, timed once on this card with CUDA 13.0: forward, with backward, in ms.
RECORDED_CARD = "NVIDIA H100 80GB HBM3"
RECORDED = {
    "wind_rwkv": {
        LARGE: (2.19, 8.48),
        (4, 4096, 32, 64): (0.802, 3.19),
        (16, 512, 12, 64): (0.133, 0.514),
        (1, 32768, 32, 64): (6.29, 24.9),
        (8, 4096, 32, 128): (2.41, 11.4),
    },
    "RWKV-LM": {
        LARGE: (3.82, 12.2),
        (4, 4096, 32, 64): (2.15, 7.00),
        (16, 512, 12, 64): (0.302, 0.936),
        (1, 32768, 32, 64): (15.7, 54.1),
    },
}
