"""What training takes of a device, for the released sizes with random weights, in bfloat16."""

import argparse
import dataclasses
import json
import math
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.random_model import SIZES, random_model
from jax_rwkv import sharding, training
from jax_rwkv.models import RWKV

TIMED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Case:
    """Named as "7.2B,lora,quantize,remat": a size, a kind of tuning, and any of those two flags."""

    name: str
    tokens: int
    layers: int | None

    def model(self) -> RWKV:
        size, tune, *flags = self.name.split(",")
        config = dataclasses.replace(SIZES[size], num_layers=self.layers or SIZES[size].num_layers)
        stored = jnp.float32 if tune == "full" else jnp.bfloat16
        model = random_model(config, stored, "quantize" in flags, remat="remat" in flags)
        if tune == "lora":
            training.add_lora(model, 16, rngs=nnx.Rngs(0))
        if tune == "state":
            training.add_tuned_state(model)
        return model

    def trainer(self, model: RWKV, mesh: Any = None) -> training.Trainer:
        filters = {
            "full": nnx.Param,
            "lora": nnx.LoRAParam,
            "state": nnx.PathContains("tuned_state"),
        }
        tune = self.name.split(",")[1]
        optimizer = training.optimizer(1e-2 if tune == "state" else 1e-4)
        return training.Trainer(model, optimizer, filters[tune], mesh=mesh, max_logit_penalty=1e-4)

    def rows(self, count: int) -> np.ndarray:
        vocab_size = SIZES[self.name.split(",")[0]].vocab_size
        return np.random.default_rng(0).integers(1, vocab_size, (count, self.tokens + 1))


def _planned_bytes(compiled: jax.stages.Compiled) -> int:
    plan = compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def _print(case: Case, row: dict[str, Any]) -> None:
    print(case.name, json.dumps(row | {"card": jax.devices()[0].device_kind}), flush=True)


def run_on_one_card(case: Case, turn: Any) -> None:
    """Compiles while the other cases do, then waits until it has the card to itself."""
    start, rows = time.perf_counter(), case.rows(1)
    compiled = case.trainer(jax.eval_shape(case.model)).compile(rows)
    row = {
        "compile_seconds": time.perf_counter() - start,
        "planned_bytes": _planned_bytes(compiled),
    }
    turn.wait()
    trainer, losses, seconds = case.trainer(case.model()), [], []
    trainer._step = compiled
    for _ in range(1 + TIMED_STEPS):
        start = time.perf_counter()
        losses.append(float(trainer.step(rows)))
        seconds.append(time.perf_counter() - start)
    row["tokens_per_second"] = case.tokens / statistics.median(seconds[1:])
    row["peak_bytes"] = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    _print(case, row | {"losses": losses})
    if not losses[-1] < losses[0]:
        raise ArithmeticError(f"the loss on one batch went from {losses[0]} to {losses[-1]}")


def run_in_turns(cases: Sequence[Case]) -> int:
    """A process for each, so that each has a peak of its own."""
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.9"}
    context = multiprocessing.get_context("spawn")
    turns = [context.Event() for _ in cases]
    jobs = [
        context.Process(target=run_on_one_card, args=pair)
        for pair in zip(cases, turns, strict=True)
    ]
    for job in jobs:
        job.start()
    for job, turn in zip(jobs, turns, strict=True):
        turn.set()
        job.join()
    return sum(job.exitcode != 0 for job in jobs)


def gathered_bytes(compiled: jax.stages.Compiled) -> list[int]:
    """Of each all-gather in the program. No more than their sum is gathered at any one time."""
    results = re.findall(r"= (.*?) all-gather(?:-done)?\(", compiled.as_text())
    arrays = re.findall(r"[a-z]+(\d+)\[([\d,]+)\]", " ".join(results))
    return [int(bits) // 8 * math.prod(map(int, shape.split(","))) for bits, shape in arrays]


def compile_for_mesh(case: Case, sizes: dict[str, int]) -> None:
    """A row for each device, unless "model" makes several share one. Nothing is run."""
    model, start = jax.eval_shape(case.model), time.perf_counter()
    model.scan_layers = True  # As `jax-rwkv train` has it over "fsdp".
    count = sum(x.size for x in jax.tree.leaves(model))
    rows = case.rows(sizes.get("data", 1) * sizes.get("fsdp", 1))
    compiled = case.trainer(model, sharding.make_mesh(**sizes)).compile(rows)
    gathers = gathered_bytes(compiled)
    row = {"mesh": sizes, "parameters": count, "planned_bytes": _planned_bytes(compiled)}
    row |= {"largest_gather_bytes": max(gathers, default=0), "all_gathers_bytes": sum(gathers)}
    _print(case, row | {"compile_seconds": time.perf_counter() - start})


def _case_name(text: str) -> str:
    if not re.fullmatch(rf"({'|'.join(SIZES)}),(full|lora|state)(,quantize)?(,remat)?", text):
        raise argparse.ArgumentTypeError(f"must be like 7.2B,lora,quantize,remat; got {text!r}")
    return text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="+", type=_case_name, help="such as 7.2B,lora,quantize,remat")
    add("--mesh", help="such as fsdp=8: only compile, for that many devices")
    add("--tokens", type=int, default=4096, help="in a row")
    add("--layers", type=int, help="in place of the size's own number")
    args = parser.parse_args(argv)
    cases = [Case(name, args.tokens, args.layers) for name in args.cases]
    if args.mesh is None:
        return run_in_turns(cases)
    for case in cases:
        compile_for_mesh(case, {a: int(n) for a, n in re.findall(r"(\w+)=(\d+)", args.mesh)})
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
