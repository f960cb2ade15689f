"""Times the server beside its engine, on the 7.2B RWKV-7 with random weights."""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import clients, generation, report
from benchmarks.generation import CHAT, SAMPLES, SHORT_REPLY, Row, Sizes
from benchmarks.random_model import random_model
from jax_rwkv import chat, tokenizer
from jax_rwkv.generation import Engine
from jax_rwkv.serving import Server

WORDS = (" the", " of", " and", " state", " token", " time", " is", " a")  # Each is one token.
SAMPLING = {
    name: getattr(CHAT, name)
    for name in (
        "top_p",
        "presence_penalty",
        "frequency_penalty",
        "penalty_decay",
        "official_order",
    )
}


def first_tokens(url: str, processes: Any, engine: Engine, sizes: Sizes) -> Iterator[Row]:
    """Chats as text, so the template and the tokenizer are timed too, as is connecting."""
    rng = random.Random(0)
    around = len(chat.prompt([{"role": "user", "content": "the"}], engine.tokenizer)) - 1

    def turn(tokens: int, role: str = "user") -> dict[str, str]:
        return {"role": role, "content": "".join(rng.choices(WORDS, k=max(tokens - around, 1)))}

    def ask(messages: list[dict[str, str]]) -> tuple[float, int, int]:
        time.sleep(0.1)  # For the device to finish the last step.
        body = {"messages": messages, "max_tokens": SHORT_REPLY, **SAMPLING}
        answer = processes.submit(clients.stream, url, body).result()
        cached = answer.usage["prompt_tokens_details"]["cached_tokens"]
        return 1e3 * answer.first_seconds, answer.usage["prompt_tokens"] - cached, cached

    ask(history := [turn(sizes.history)])
    turns = [
        ask(history := [*history, turn(1, "assistant"), turn(sizes.turn)]) for _ in range(SAMPLES)
    ]
    if min(cached for *_, cached in turns) < sizes.history:
        raise AssertionError(f"the history was not found in the cache: {turns}")
    work = f"Server: first token of a turn of {turns[0][1]} after {sizes.history:,} cached"
    yield Row(work, statistics.median(ms for ms, *_ in turns), "ms")

    prompts = [ask([turn(sizes.prompt)]) for _ in range(SAMPLES)]
    work = f"Server: first token of a prompt of {min(read for _, read, _ in prompts):,}"
    yield Row(work, statistics.median(ms for ms, *_ in prompts), "ms")


def streams(url: str, processes: Any, count: int, bodies: list[Any], alone: float) -> Iterator[Row]:
    start = time.perf_counter()
    shares = processes.map(
        clients.stream_all, [url] * count, [bodies[i::count] for i in range(count)]
    )
    answers = [answer for share in shares for answer in share]
    seconds = time.perf_counter() - start
    tokens = sum(answer.usage["completion_tokens"] for answer in answers)
    cached = sum(answer.usage["prompt_tokens_details"]["cached_tokens"] for answer in answers)
    if tokens != sum(body["max_tokens"] for body in bodies) or cached:
        raise AssertionError(f"{tokens} tokens came, and {cached} were cached")
    work = f"Server: the same from {len(bodies)} streaming clients"
    yield Row(work, tokens / seconds, "new tokens/s", tokens / seconds / alone)
    yield Row("Server: tokens in a chunk", tokens / sum(a.chunks for a in answers), "tokens")


def measure(model: Any, engine: Engine, sizes: Sizes, count: int, all_rows: bool) -> Iterator[Row]:
    """The share of a server's row is of the engine's rate in the last row before the server's."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, spawn) as processes:
        started = processes.map(clients.stream_all, [""] * count, [[]] * count)
        if all_rows:
            rows = generation.measure(model, sizes, engine)
        else:
            engine.warm_up()
            rows = generation.serving(engine, sizes, model.config.vocab_size)
        for row in rows:
            yield row
        list(started)
        # Of the engine's lengths, but with other tokens, which its cache does not know.
        prompts = generation.mixed_prompts(sizes.rows, 2 * sizes.prompt, 60_000)
        bodies = [{"prompt": ids, "max_tokens": sizes.reply, "ignore_eos": True} for ids in prompts]
        with clients.serving(Server(engine, "random", port=0)) as url:
            yield from streams(url, processes, count, bodies, row.value)
            yield from first_tokens(url, processes, engine, sizes)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--all", action="store_true", help="first, every row of benchmarks.generation")
    add("--layers", type=int, help="in place of the usual number")
    add("--tiny", action="store_true", help="a tiny model, to try the command")
    add("--out", type=Path, default=report.RESULTS / "h100-serving.json")
    args = parser.parse_args(argv)

    config, sizes, processes, options = generation.LARGE, Sizes(), 8, {}
    if args.tiny:
        config = dataclasses.replace(generation.TINY, vocab_size=config.vocab_size)
        sizes = Sizes(rows=2, steps=2, reply=4, prompt=16, history=40, turn=8)
        processes, options = 1, {"piece_shapes": [(1, 16)], "batch_sizes": []}
    config = dataclasses.replace(config, num_layers=args.layers or config.num_layers)
    saved = {"card": jax.devices()[0].device_kind, "layers": config.num_layers, "rows": []}
    model = random_model(config, jnp.bfloat16)
    engine = Engine(model, tokenizer.load("world"), slots=sizes.rows, **options)
    for row in measure(model, engine, sizes, processes, args.all):
        print(json.dumps(row._asdict()), flush=True)
        saved["rows"].append(row._asdict())
        args.out.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
