import concurrent.futures
import contextlib
import time
import types

import jax.numpy as jnp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jax_rwkv import checkpoint, tokenizer
from jax_rwkv.generation import Engine
from jax_rwkv.serving import Limits, Server
from serving.parrot import Parrot

KEY = "sesame"


def small_engine(model, slots, **options):
    options |= {"slots": slots, "batch_sizes": [], "piece_shapes": [(1, 32)]}
    return Engine(model, tokenizer.load("bytes"), **options)


@contextlib.contextmanager
def running(engine, **options):
    server = Server(engine, "org/tiny", port=0, **options)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, timeout=120)
    with concurrent.futures.ThreadPoolExecutor() as thread:
        ended = thread.submit(server.run)
        try:
            with client:
                yield types.SimpleNamespace(
                    engine=engine, server=server, client=client, ended=ended
                )
        finally:
            server.stop()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(served):
    text = served.client.get(f"{served.server.url}/metrics", cast_to=str)
    return {
        ":".join([sample.name.removeprefix("jax_rwkv_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@pytest.fixture(scope="module")
def model(reference_dir, quick_compilation):
    return checkpoint.load(reference_dir / "checkpoints" / "random-v4.pth", jnp.float32)


@pytest.fixture(scope="module")
def real(model):
    with running(small_engine(model, 4)) as served:
        yield served


@pytest.fixture(scope="module")
def parrot(quick_compilation):
    limits = Limits(body_bytes=20_000, prompt_tokens=1000, new_tokens=10**7, queue=1)
    with running(small_engine(Parrot(), 2), api_key=KEY, limits=limits) as served:
        yield served
