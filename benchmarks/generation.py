"""Times streaming, sampling and the engine on the 7.2B RWKV-7 with random weights."""

import argparse
import concurrent.futures
import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import report
from benchmarks.random_model import SIZES, random_model
from jax_rwkv.generation import PRESETS, Engine, Request, Sampling, Session
from jax_rwkv.models import RWKV, Config

LARGE = SIZES["7.2B"]
TINY = Config(version=4, vocab_size=64, num_layers=1, width=8)
PLAIN = Sampling(stop_tokens=())
CHAT = dataclasses.replace(PRESETS["chat"], stop_tokens=())
THINK = dataclasses.replace(PRESETS["think"], stop_tokens=())
SAMPLES, SHORT_REPLY = 3, 4


class Sizes(NamedTuple):
    rows: int = 256
    steps: int = 48  # In one timed call.
    reply: int = 256
    prompt: int = 1024
    history: int = 8000
    turn: int = 32


class Row(NamedTuple):
    work: str
    value: float
    unit: str
    share: float | None = None  # Of `generate`'s rate, on as many rows.
    same_tokens: float | None = None  # The share of the tokens that `generate` drew too.


def mixed_prompts(
    count: int = 256, longest: int = 2048, vocab_size: int = 65_530
) -> list[list[int]]:
    """Lengths are spread evenly from 16 to `longest`, in a random order."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.linspace(16, longest, count).astype(int))
    return [rng.integers(1, vocab_size, length).tolist() for length in lengths]


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _rate(call: Callable[[], Any], tokens: int) -> float:
    """The first call is not timed, so each timed one waits for a step that another left running."""
    call()
    return tokens / statistics.median(_seconds(call) for _ in range(SAMPLES))


def _session_call(
    model: RWKV, rows: int, sampling: Sampling, streamed: bool
) -> Callable[[int], Any]:
    session = Session(model, prefill_size=1)
    session.generate([[1]] * rows, 0)
    if streamed:
        return lambda steps: np.transpose(list(session.stream([[]] * rows, steps, sampling)))
    return lambda steps: np.array(session.generate([[]] * rows, steps, sampling))


def _drain(engine: Engine) -> None:
    while engine.busy:
        engine.step()


def decoding(model: RWKV, engine: Engine, rows: int, steps: int) -> Iterator[Row]:
    def in_session(sampling: Sampling, streamed: bool) -> tuple[float, np.ndarray]:
        call = _session_call(model, rows, sampling, streamed)
        first = call(steps)
        return _rate(lambda: call(steps), rows * steps), first

    def in_engine(sampling: Sampling) -> tuple[float, np.ndarray]:
        requests = [engine.submit([1], 10**9, sampling, row=row) for row in range(rows)]
        while not requests[-1].tokens:
            engine.step()
        rate = _rate(lambda: [engine.step() for _ in range(steps)], rows * steps)
        for request in requests:
            engine.cancel(request)
        return rate, np.array([request.tokens[:steps] for request in requests])

    plain, tokens = in_session(PLAIN, streamed=False)
    of = f"{rows} row{'s' * (rows > 1)}"
    yield Row(f"`generate`, {of}", plain, "tokens/s")
    for work, (rate, drawn) in {
        "stream": in_session(PLAIN, True),
        "Engine": in_engine(PLAIN),
    }.items():
        yield Row(
            f"`{work}`, {of}", rate, "tokens/s", rate / plain, float(np.mean(drawn == tokens))
        )
    if rows > 1:
        for work, (rate, _) in {
            f"`generate`, {of}, top-p and penalties": in_session(CHAT, streamed=False),
            f"`Engine`, {of}, top-p and penalties": in_engine(CHAT),
            f"`Engine`, {of}, top-k too": in_engine(THINK),
        }.items():
            yield Row(work, rate, "tokens/s", rate / plain)


def serving(engine: Engine, sizes: Sizes, vocab_size: int) -> Iterator[Row]:
    rng = np.random.default_rng(1)

    def text(length: int) -> list[int]:
        return rng.integers(1, vocab_size, length).tolist()

    def first_token(prompt: list[int]) -> tuple[float, Request]:
        time.sleep(0.1)  # For the device to finish the last step.
        start, request = time.perf_counter(), engine.submit(prompt, SHORT_REPLY, CHAT)
        while not request.tokens:
            engine.step()
        ms = 1e3 * (time.perf_counter() - start)
        _drain(engine)
        return ms, request

    times = [first_token(text(sizes.prompt))[0] for _ in range(SAMPLES)]
    yield Row(f"First token of a prompt of {sizes.prompt:,}", statistics.median(times), "ms")
    first_token(history := text(sizes.history))
    turns = [first_token(history + text(sizes.turn)) for _ in range(SAMPLES)]
    if any(request.cached_tokens != sizes.history for _, request in turns):
        raise AssertionError("the history was not found in the cache")
    work = f"First token of a turn of {sizes.turn} after {sizes.history:,} cached"
    yield Row(work, statistics.median(ms for ms, _ in turns), "ms")

    for prompt in mixed_prompts(sizes.rows, 2 * sizes.prompt, vocab_size):
        engine.submit(prompt, sizes.reply, PLAIN)
    work = (
        f"{sizes.rows} requests at once, prompts of 16 to {2 * sizes.prompt:,}, {sizes.reply} new"
    )
    yield Row(work, sizes.rows * sizes.reply / _seconds(lambda: _drain(engine)), "new tokens/s")


def measure(model: RWKV, sizes: Sizes, engine: Engine) -> Iterator[Row]:
    """`engine` has `sizes.rows` slots, and is warmed up here."""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        sessions = [threads.submit(_session_call, model, n, PLAIN, False) for n in (1, sizes.rows)]
        yield Row("`warm_up`, beside two sessions' compilations", _seconds(engine.warm_up), "s")
        while sessions:
            sessions.pop().result()
    for rows in (1, sizes.rows):
        yield from decoding(model, engine, rows, sizes.steps)
    yield from serving(engine, sizes, model.config.vocab_size)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, help="in place of the usual number")
    add("--quantize", action="store_true", help="8-bit weights")
    add("--tiny", action="store_true", help="a tiny model, to try the command")
    add("--out", type=Path, default=report.RESULTS / "h100-generation.json")
    args = parser.parse_args(argv)

    config, sizes, options = LARGE, Sizes(), {}
    if args.tiny:
        config, sizes = TINY, Sizes(rows=2, steps=2, reply=2, prompt=16, history=40, turn=2)
        options = {"piece_shapes": [(1, 16)]}
    config = dataclasses.replace(config, num_layers=args.layers or config.num_layers)
    saved = {"card": jax.devices()[0].device_kind, "layers": config.num_layers, "rows": []}
    model = random_model(config, jnp.bfloat16, args.quantize)
    for row in measure(model, sizes, Engine(model, slots=sizes.rows, **options)):
        print(json.dumps(row._asdict()), flush=True)
        saved["rows"].append(row._asdict())
        args.out.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
