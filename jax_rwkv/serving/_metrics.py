"""What /metrics reports."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jax_rwkv.generation import Engine

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
GAUGES = {
    "slots": "Choices that can run at once",
    "running": "Choices that have a slot",
    "waiting": "Choices that wait for one",
    "cached_bytes": "Size of the state cache",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = functools.partial(Counter, namespace="jax_rwkv", registry=registry)
        histogram = functools.partial(
            Histogram, namespace="jax_rwkv", registry=registry, buckets=SECONDS
        )
        self.requests = counter("requests", "Requests that the engine was given")
        self.errors = counter("errors", "Requests that were answered with an error", ["status"])
        self.choices = counter("choices", "Choices that have ended", ["reason"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of those")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were not read again")
        self.generated_tokens = counter("generated_tokens", "Tokens drawn")
        self.first_token = histogram("first_token_seconds", "From a request to its first token")
        self.duration = histogram("request_seconds", "From a request to the end of its answer")
        for name, meaning in GAUGES.items():
            gauge = Gauge(name, meaning, namespace="jax_rwkv", registry=registry)
            gauge.set_function(functools.partial(getattr, engine, name))
