"""Trains one model twice in bfloat16, on the CUDA kernels and on "xla", and compares the losses.

    python benchmarks/training_parity.py --out parity.json

Both runs start from the same parameters and see the same batches of Python's standard library.
The exit status is 1 if the losses of any step are more than 2% apart.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_rwkv import data, tokenizer
from jax_rwkv.models import RWKV, Config
from jax_rwkv.training import loss, optimizer, schedule

TOLERANCE = 0.02
WINDOW = 10
# Matrix products go to cuBLAS in both runs: tuning Triton's would be most of the compile time.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--sequence-length", type=int, default=256)
    # Low, and reached slowly: near the edge of stability, rounding alone separates two runs.
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--implementations", nargs=2, default=["cuda", "xla"], metavar=("TESTED", "BASELINE")
    )
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    if len(set(args.implementations)) != 2:
        parser.error("--implementations must differ")
    return args


def build(args: argparse.Namespace, implementation: Any) -> RWKV:
    config = Config(version=7, vocab_size=256, num_layers=args.layers, width=args.width)
    return RWKV(
        config,
        dtype=jnp.bfloat16,
        implementation=implementation,
        scan_layers=True,
        rngs=nnx.Rngs(args.seed),
    )


def parameters_of(model: RWKV) -> dict[str, Any]:
    return nnx.to_pure_dict(nnx.state(model))


def next_token_loss(graph: nnx.GraphDef[RWKV], parameters: Any, batch: data.Batch) -> jax.Array:
    return loss(
        nnx.merge(graph, parameters), batch.tokens, weights=batch.weights, reset=batch.resets
    )


def lower_gradient(model: RWKV, batch: data.Batch) -> jax.stages.Lowered:
    gradient = jax.value_and_grad(partial(next_token_loss, nnx.graphdef(model)))
    return jax.jit(gradient).lower(parameters_of(model), batch)


def lower_update(recipe: optax.GradientTransformation, model: RWKV) -> jax.stages.Lowered:
    """Apart from the gradient, so that it compiles once for both runs."""

    def update(parameters: Any, moments: Any, gradients: Any) -> tuple[Any, Any]:
        updates, moments = recipe.update(gradients, moments, parameters)
        return optax.apply_updates(parameters, updates), moments

    parameters = parameters_of(model)
    moments = jax.eval_shape(recipe.init, parameters)
    return jax.jit(update, donate_argnums=(0, 1)).lower(parameters, moments, parameters)


def train(gradient: Any, update: Any, initial: Any, batches: list[data.Batch]) -> dict[str, Any]:
    parameters, moments = jax.device_put(initial, may_alias=False)
    losses = []
    for batch in batches:
        value, gradients = gradient(parameters, batch)
        parameters, moments = update(parameters, moments, gradients)
        losses.append(value)
        if len(losses) == 1:  # The first step loads the kernels.
            jax.block_until_ready(parameters)
            start = time.perf_counter()
    jax.block_until_ready(parameters)
    seconds = time.perf_counter() - start
    return {
        "tokens_per_second": (len(batches) - 1) * batches[0].weights.size / seconds,
        "losses": [float(value) for value in jax.device_get(losses)],
    }


def window_means(losses: np.ndarray) -> np.ndarray:
    return np.array([losses[i : i + WINDOW].mean() for i in range(0, len(losses), WINDOW)])


def compare(runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    tested, baseline = (np.array(run["losses"]) for run in runs.values())
    means = window_means(tested), window_means(baseline)
    step_gaps, window_gaps = np.abs(tested / baseline - 1), np.abs(means[0] / means[1] - 1)
    print(f"{'steps':>9}", *(f"{name:>10}" for name in runs), f"{'gap':>8}")
    for index, (ours, theirs, gap) in enumerate(zip(*means, window_gaps, strict=True)):
        steps = f"{index * WINDOW + 1}-{min((index + 1) * WINDOW, len(tested))}"
        print(f"{steps:>9} {ours:10.4f} {theirs:10.4f} {gap:8.3%}")
    passed = bool(step_gaps.max() <= TOLERANCE)  # False for NaN too.
    print(
        f"Largest gap: {window_gaps.max():.3%} over {WINDOW} steps, {step_gaps.max():.3%} in one "
        f"(step {step_gaps.argmax() + 1}). {'Within' if passed else 'NOT within'} {TOLERANCE:.0%}."
    )
    return {
        "largest_window_gap": window_gaps.max(),
        "largest_step_gap": step_gaps.max(),
        "passed": passed,
    }


def main() -> int:
    args = parse_arguments()
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()

    def log(message: str) -> None:
        print(f"[{time.perf_counter() - start:5.1f} s] {message}", flush=True)

    device = jax.devices()[0].device_kind
    log(f"{device}, jax {jax.__version__}: {args.layers} x {args.width}, bfloat16")
    recipe = optimizer(schedule(args.learning_rate, args.steps, warmup_steps=args.steps // 4))
    library = data.load(None, tokenizer.load("bytes"))
    loader = data.Loader(library, args.batch_size, args.sequence_length, seed=args.seed)
    batches = [next(loader) for _ in range(args.steps)]

    # XLA compiles without the interpreter lock, so everything compiles while the model is built.
    with ThreadPoolExecutor() as pool:
        compiling = []
        for name in args.implementations:
            abstract = nnx.eval_shape(partial(build, args, name))
            compiling.append(
                pool.submit(lower_gradient(abstract, batches[0]).compile, COMPILER_OPTIONS)
            )
        compiling.append(pool.submit(lower_update(recipe, abstract).compile))
        log("traced")
        parameters = parameters_of(build(args, "xla"))
        moments = recipe.init(parameters)
        log("initialised")
        *gradients, update = (future.result() for future in compiling)
    log("compiled")

    runs = {}
    for name, gradient in zip(args.implementations, gradients, strict=True):
        runs[name] = train(gradient, update, (parameters, moments), batches)
        log(f"{name}: {runs[name]['tokens_per_second']:,.0f} tokens/s")
    comparison = compare(runs)
    if args.out:
        settings = {name: value for name, value in vars(args).items() if name != "out"}
        results = {"device": device, "jax": jax.__version__, "settings": settings, "runs": runs}
        args.out.write_text(json.dumps(results | comparison, indent=1) + "\n")
    return 0 if comparison["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
