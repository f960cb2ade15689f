"""Times training and prefill of RWKV-7 with random weights, and saves the rows as JSON."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")  # The peers' training batches need it.

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers, profile, report, timing
from benchmarks.random_model import SIZES, random_model
from jax_rwkv import generation, training
from jax_rwkv.models import RWKV, Config
from jax_rwkv.nn import rwkv7
from jax_rwkv.ops.rwkv7_block import (
    cuda as fused_kernels,
    factored_output,
    reference as definitions,
)

PEAK_FLOPS = 989e12  # An H100's, in bfloat16.
SMALL = SIZES["1.5B"]
TINY = Config(version=7, vocab_size=64, num_layers=2, width=64)
TRAIN_TOKENS, PROMPT_TOKENS = 4096, 32_768
TIMED_STEPS = 8
FUSED = ("norm_and_mix", "gates", "output")

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Work:
    measure: Callable[["Work"], Result]
    config: Config
    batch: int
    tokens: int
    remat: bool = False


def _tokens(work: Work, extra: int = 0) -> np.ndarray:
    shape = work.batch, work.tokens + extra
    return np.random.default_rng(0).integers(1, work.config.vocab_size, shape, np.int32)


def _total(attribute: str, tree: Any) -> int:
    return sum(getattr(x, attribute) for x in jax.tree.leaves(tree))


def _outside_embedding(attribute: str, model: RWKV) -> int:
    return _total(attribute, model) - _total(attribute, model.emb)


def _time(call: Callable[[], Any], tokens: int, clock: Callable[[Any], float]) -> Result:
    start = time.perf_counter()
    jax.block_until_ready(call())
    first = time.perf_counter() - start
    ms = clock(call)
    return {"tokens_per_second": 1e3 * tokens / ms, "ms": ms, "compile_seconds": first - ms / 1e3}


def _period(step: Callable[[], jax.Array]) -> float:
    """The mean milliseconds between steps' ends. As in `training.run`, one is queued ahead."""
    running, ends = step(), []
    for _ in range(TIMED_STEPS + 1):
        queued = step()
        running.block_until_ready()
        ends.append(time.perf_counter())
        running = queued
    running.block_until_ready()
    return 1e3 * (ends[-1] - ends[0]) / TIMED_STEPS


def train(work: Work) -> Result:
    model = random_model(work.config, jnp.float32, remat=work.remat, scan_layers=work.remat)
    limit = PEAK_FLOPS / (6 * _outside_embedding("size", model))
    trainer, losses = training.Trainer(model, training.optimizer(1e-4)), []
    del model
    tokens = _tokens(work, extra=1)

    def step() -> jax.Array:
        losses.append(trainer.step(tokens))
        return losses[-1]

    result = _time(step, work.batch * work.tokens, _period)
    if not losses[-1] < losses[0]:
        raise ArithmeticError(f"the loss on one batch went from {losses[0]} to {losses[-1]}")
    parts = {} if work.remat else profile.breakdown(step)
    if memory := jax.devices()[0].memory_stats():
        result["peak_bytes"] = memory["peak_bytes_in_use"]
    return result | {"limit": limit, "breakdown_ms": parts}


def prefill(work: Work) -> Result:
    model = random_model(work.config, jnp.bfloat16)
    session, prompts = generation.Session(model, prefill_size=work.tokens), _tokens(work)
    # Only the last token reaches the head.
    limit = PEAK_FLOPS / (2 * _total("size", model.blocks))
    clock = functools.partial(timing.milliseconds, samples=3)
    return _time(lambda: session.generate(prompts, 1), prompts.size, clock) | {"limit": limit}


WORK = {
    "train": Work(train, SMALL, 4, TRAIN_TOKENS),
    "prefill": Work(prefill, SMALL, 1, PROMPT_TOKENS),
}


def _token_scan(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs, **options: op(*inputs, **options | {"implementation": "reference"})


@contextlib.contextmanager
def _variant(wkv: str, unfused: Sequence[str]) -> Iterator[None]:
    """Swaps parts of the block, and leaves the rest of the model as it is."""
    with contextlib.ExitStack() as stack:
        if wkv != "kernel" or "gates" in unfused:
            stack.enter_context(mock.patch.object(rwkv7.fused, "fuses_gates", return_value=False))
        if wkv != "kernel":
            sequence, step = map(_token_scan, (rwkv7.wkv7, rwkv7.wkv7_step))
            if wkv == "rwkv-ops":
                sequence = peers.rwkv_ops_as_wkv7(SMALL.head_size)
            stack.enter_context(mock.patch.multiple(rwkv7, wkv7=sequence, wkv7_step=step))
        if "output" in unfused:
            stack.enter_context(mock.patch.object(factored_output, "takes", return_value=False))
        for name in unfused:
            definition = functools.partial(_without_required, getattr(definitions, name))
            stack.enter_context(mock.patch.object(fused_kernels, name, definition))
        yield


def _without_required(definition: Any, *operands: Any, required: bool, **static: Any) -> Any:
    return definition(*operands, **static)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("work", choices=WORK, help="one at a time, so that each compiles cold and has all memory")
    add("--wkv", choices=("kernel", "token-scan", "rwkv-ops"), default="kernel")
    add("--unfused", nargs="+", choices=FUSED, default=[], help="leave these kernels to XLA")
    add("--size", choices=SIZES, help="a released model's, in place of the usual one")
    add("--batch", type=int, help="in place of the usual one")
    add("--tokens", type=int, help="in a row, in place of the usual number")
    add("--layers", type=int, help="in place of the usual number")
    add("--tiny", action="store_true", help="a tiny model, to try the command")
    add("--out", type=Path, default=report.MODELS, help="a JSON file, whose other rows are kept")
    args = parser.parse_args(argv)

    work = WORK[args.work]
    if args.size:
        work = dataclasses.replace(work, config=SIZES[args.size])
    if args.tiny:
        work = dataclasses.replace(work, config=TINY, batch=min(work.batch, 2), tokens=8)
    work = dataclasses.replace(
        work,
        config=dataclasses.replace(work.config, num_layers=args.layers or work.config.num_layers),
        batch=args.batch or work.batch,
        tokens=args.tokens or work.tokens,
        remat=args.wkv == "token-scan",  # It saves a state for every token.
    )
    with _variant(args.wkv, args.unfused):
        sizes = {"batch": work.batch, "tokens": work.tokens, "layers": work.config.num_layers}
        row = sizes | work.measure(work)
    row["card"] = jax.devices()[0].device_kind
    work_name = f"{args.work}-{args.size}" if args.size else args.work
    name = " ".join([work_name, args.wkv, *(f"-{name}" for name in args.unfused)])
    print(name, json.dumps(row))
    rows = json.loads(args.out.read_text()) if args.out.exists() else {}
    args.out.write_text(json.dumps(rows | {name: row}, indent=1) + "\n")


if __name__ == "__main__":
    main()
