"""Sends a tiny model's server many requests, a tenth of them dropped or malformed.

It fails if any other answer is wrong, or if a slot or anything of a request is left behind.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import gc
import json
import random
import time
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import clients
from benchmarks.random_model import random_model
from jax_rwkv import chat, tokenizer
from jax_rwkv.generation import Engine, Request, Sampling, Session
from jax_rwkv.models import RWKV, Config
from jax_rwkv.serving import Limits, Server

BYTES = tokenizer.load("bytes")
LONGEST = 24
LIMITS = Limits(body_bytes=10_000, prompt_tokens=1000, new_tokens=10**9)
ENDLESS = {"prompt": "On and on", "max_tokens": LIMITS.new_tokens, "ignore_eos": True}
MALFORMED = [
    b'{"prompt": "cut',
    b" " * (LIMITS.body_bytes + 1),
    {"prompt": "x" * (LIMITS.prompt_tokens + 1)},
    {"prompt": [[1], [256]]},
    {"prompt": "x", "temperature": -1},
    {"prompt": "x", "logit_bias": {"256": -100}},
    {"messages": [{"role": "nobody", "content": ""}]},
]
Case = tuple[dict[str, Any], list[int]]  # A body, and the tokens that a `Session` draws for it.


def make_cases(model: RWKV, count: int) -> list[Case]:
    """Their openings are shared, so that the cache is used, and overflows."""
    rng, cases = random.Random(0), []
    for seed in range(count):
        text = f"Opening {seed % 3}, which others share. " + "".join(
            rng.choices("abc 世界", k=rng.randrange(40))
        )
        messages = [{"role": "user", "content": text}]
        body = {"messages": messages} if seed % 2 else {"prompt": text}
        ids = chat.prompt(messages, BYTES) if seed % 2 else BYTES.encode(text)
        settings = {"temperature": rng.uniform(0.2, 1), "presence_penalty": rng.random()}
        session = Session(model, seed=seed, prefill_size=32)
        (tokens,) = session.generate([ids], LONGEST, Sampling(**settings))
        cases.append((body | settings | {"seed": seed}, tokens))
    return cases


def send(url: str, cases: Sequence[Case], number: int) -> str:
    """Says what became of request `number`."""
    rng = random.Random(number)
    streamed = rng.random() < 0.5
    if number % 20 == 0:
        with clients.posted(url, rng.choice(MALFORMED)) as sent:
            response = sent.getresponse()
            is_refused = response.status in (400, 413) and "error" in json.load(response)
            return "refused" if is_refused else "wrong"
    if number % 20 == 10:
        with clients.posted(url, ENDLESS | {"stream": streamed}) as sent:
            if streamed:  # While it waits, or after some tokens.
                sent.getresponse().read(rng.choice([0, 1000]))
            else:
                time.sleep(rng.random() / 20)
        return "dropped"
    (body, tokens), most = rng.choice(cases), rng.randint(1, LONGEST)
    body, tokens = body | {"max_tokens": most}, tokens[:most]
    if streamed:
        text, usage, *_ = clients.stream(url, body)
    else:
        with clients.posted(url, body) as sent:
            answer = json.load(sent.getresponse())
        (choice,), usage = answer["choices"], answer["usage"]
        text = choice["message"]["content"] if "messages" in body else choice["text"]
    expected = BYTES.decode(filter(None, tokens))
    expected = expected.strip() if "messages" in body else expected
    return "right" if (text, usage["completion_tokens"]) == (expected, len(tokens)) else "wrong"


def _wait_until(holds: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        if time.monotonic() > deadline:
            raise AssertionError(f"it never held that {what}")
        time.sleep(0.05)


def _requests_alive() -> int:
    gc.collect()
    return sum(type(each) is Request for each in gc.get_objects())


def _usage(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    process = {family.name: family.samples[0].value for family in families if family.samples}
    return {
        "python_objects": len(gc.get_objects()),
        "device_arrays": len(jax.live_arrays()),
        "open_files": process.get("process_open_fds", 0),  # These two only on Linux.
        "resident_mb": round(process.get("process_resident_memory_bytes", 0) / 1e6, 1),
    }


def hold(engine: Engine, cases: Sequence[Case], requests: int, rounds: int) -> list[dict[str, Any]]:
    """After each round: what became of the requests so far, and what the process holds."""
    outcomes: collections.Counter[str] = collections.Counter()
    results, others = [], _requests_alive()
    with clients.serving(Server(engine, "tiny", port=0, limits=LIMITS)) as url:
        for start in range(rounds):
            numbers = range(requests * start // rounds, requests * (start + 1) // rounds)
            with concurrent.futures.ThreadPoolExecutor(3 * engine.slots) as threads:
                outcomes.update(threads.map(lambda n: send(url, cases, n), numbers))
            if outcomes["wrong"]:
                raise AssertionError(f"answers were wrong: {outcomes}")
            _wait_until(lambda: not engine.busy, "the dropped requests had ended")
            with contextlib.ExitStack() as endless:
                for _ in range(engine.slots):
                    endless.enter_context(clients.posted(url, ENDLESS))
                _wait_until(lambda: engine.running == engine.slots, "every slot could be used")
            _wait_until(lambda: _requests_alive() <= others, "no request was left in memory")
            results.append(dict(outcomes) | _usage(url))
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hold", description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args(argv)
    config = Config(version=7, vocab_size=256, num_layers=2, width=64)
    model = random_model(config, jnp.float32, dtype=jnp.float32)
    engine = Engine(
        model, BYTES, slots=8, batch_sizes=[], piece_shapes=[(2, 32)], cache_bytes=2**20
    )
    for result in hold(engine, make_cases(model, 40), args.requests, rounds=4):
        print(json.dumps(result))


if __name__ == "__main__":
    main()
