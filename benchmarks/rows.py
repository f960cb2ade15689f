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
    version: int = 7  # WKV-4 has H x N channels.
    decay_by: Literal["head", "channel"] | None = None  # Makes it the delta rule.
    steep: bool = False  # Each log decay is -exp(2 normal - 2), as WKV-6's always is.

    @property
    def is_step(self) -> bool:
        return len(self.shape) == 3

    @property
    def op(self) -> str:
        return ("delta_rule" if self.decay_by else f"wkv{self.version}") + "_step" * self.is_step

    @property
    def name(self) -> str:
        *outer, heads, size = self.shape
        shape = (*outer, heads * size) if self.version == 4 else self.shape
        return f"{self.op} {shape} {self.variant}".strip()

    def tiny(self) -> "Row":
        """The same row at a size that shows only whether the benchmark runs."""
        shape = (2, 1, 64) if self.is_step else (2, 24, 1, 64)
        return dataclasses.replace(self, shape=shape, document_length=self.document_length and 10)


@dataclasses.dataclass(frozen=True)
class StatelessRow:
    op: str
    shape: tuple[int, ...]  # (rows, in, out) for mm8; otherwise that of the largest argument.
    is_tiny: bool = False

    @property
    def name(self) -> str:
        return f"{self.op} {self.shape}"

    def tiny(self) -> "StatelessRow":
        return StatelessRow(self.op, tuple(min(size, 8) for size in self.shape), is_tiny=True)


STREAMS = (16_384, 4, 4096)
LARGE = (8, 4096, 64, 64)
STEP = (256, 64, 64)
MEDIUM, LONG = (4, 4096, 32, 64), (1, 32768, 32, 64)
SMALL_HEADS, DELTA = (8, 4096, 128, 32), (4, 4096, 32, 128)
DELTA_RULES: dict[str, Literal["head", "channel"]] = {"Gated DeltaNet": "head", "KDA": "channel"}
EARLIER_VERSIONS = (6, 5, 4)

GROUPS: dict[str, list[Row | StatelessRow]] = {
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
    "corners": [Row(LARGE, "steep", steep=True), Row(SMALL_HEADS), Row(SMALL_HEADS, version=6)],
    "delta": [
        *(
            Row(shape, variant, decay_by=decay_by)
            for variant, decay_by in DELTA_RULES.items()
            for shape in (DELTA, (1, 32768, 32, 128))
        ),
        Row(DELTA, "KDA, steep", decay_by="channel", steep=True),
        Row((256, 32, 128), "KDA", decay_by="channel"),
    ],
    "mm8": [StatelessRow("mm8", (rows, 4096, 16_384)) for rows in (1, 16, 256, 4096)],
    "mhc": [
        StatelessRow("mhc.pre_op", STREAMS),
        StatelessRow("mhc.post_op", STREAMS),
        StatelessRow("mhc.sinkhorn_knopp", (16_384, 4, 4)),
        StatelessRow("mhc.rmsnorm", (16_384, 16_384)),
    ],
    "mhc-parts": [
        *(
            StatelessRow(f"mhc.stream_{name}", STREAMS)
            for name in ("aggregate", "distribute", "mix")
        ),
        StatelessRow("mhc.rmsnorm", (16_384, 4096)),
    ],
    "rope": [StatelessRow("rope", (8, 4096, 32, 128))],
    "long": [Row((1, time, 32, 64), "long") for time in (81_920, 163_840, 327_680)],
    "xla": [Row(LARGE, "xla", implementation="xla"), Row(STEP, "xla", implementation="xla")],
    "cpu": [
        Row(shape, variant, dtype="float32", implementation=implementation)
        for shape in ((4, 256, 4, 32), (4, 256, 12, 64), (1, 1024, 32, 64), (2, 256, 4, 128))
        for variant, implementation in (("xla", "xla"), ("token scan", "reference"))
    ],
    "scan": [Row(LARGE, "token scan", implementation="reference")],
    **{
        f"wkv{version}": [
            *(Row(shape, version=version) for shape in (LARGE, MEDIUM, LONG, STEP)),
            Row(STEP, "slots", pool_factor=4, version=version),
        ]
        for version in EARLIER_VERSIONS
    },
    "earlier-xla": [Row(LARGE, "xla", implementation="xla", version=v) for v in EARLIER_VERSIONS],
    "earlier-scan": [
        Row(LARGE, "token scan", implementation="reference", version=v) for v in EARLIER_VERSIONS
    ],
}
DEFAULT_GROUPS = (
    "shapes",
    "step",
    "variants",
    "delta",
    "wkv6",
    "wkv5",
    "wkv4",
    "mm8",
    "mhc",
    "rope",
)

# Peers timed once on this card with CUDA 13.0: forward and, if recorded, with backward, in ms.
RECORDED_CARD = "NVIDIA H100 80GB HBM3"
RECORDED: dict[str, dict[Row, tuple[float, ...]]] = {
    "wind_rwkv": {
        Row(LARGE): (2.19, 8.48),
        Row(MEDIUM): (0.802, 3.19),
        Row((16, 512, 12, 64)): (0.133, 0.514),
        Row(LONG): (6.29, 24.9),
        Row((8, 4096, 32, 128)): (2.41, 11.4),
    },
    "RWKV-LM": {
        Row(LARGE): (3.82, 12.2),
        Row(MEDIUM): (2.15, 7.00),
        Row((16, 512, 12, 64)): (0.302, 0.936),
        Row(LONG): (15.7, 54.1),
        Row(LARGE, version=6): (4.20, 25.9),
        Row(MEDIUM, version=6): (3.79, 23.9),
        Row(LONG, version=6): (29.9,),
        Row(LARGE, version=4): (0.778, 3.61),
        Row(MEDIUM, version=4): (0.650, 2.63),
        Row(LONG, version=4): (4.95,),
    },
    "fla-core": {
        Row(LARGE): (5.23, 20.6),
        Row(MEDIUM): (1.47, 5.65),
        Row(LONG): (3.98, 13.8),
        Row(LARGE, version=6): (4.00, 14.6),
        Row(MEDIUM, version=6): (1.07, 4.07),
        Row(LONG, version=6): (2.51, 8.90),
    },
}
