"""Answers lm-eval's three kinds of request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from jax_rwkv import generation
from jax_rwkv._progress import progress_bar
from jax_rwkv.models import Network
from jax_rwkv.tokenizer import END_OF_TEXT, Tokenizer

BATCHES_AT_ONCE = 64  # Between two reports of progress.


class LanguageModel(LM):  # type: ignore[misc]
    """What `lm_eval.simple_evaluate` takes as `model`. No text is cut, however long."""

    def __init__(
        self, model: Network, tokenizer: Tokenizer, *, batch_size: int = 8, progress: bool = False
    ) -> None:
        super().__init__()
        self._model, self._tokenizer = model, tokenizer
        self._batch_size, self._progress = batch_size, progress

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._score([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [total for total, _ in self._score([self._pair("", *r.args) for r in requests])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        engine = generation.Engine(self._model, self._tokenizer, slots=self._batch_size)
        replies = []
        with progress_bar(len(requests), unit=" replies", disable=not self._progress) as bar:
            for row, request in enumerate(requests):
                replies.append(self._submit(engine, row, *request.args))
                # Each request that waits holds tables as large as the vocabulary.
                while engine.waiting > engine.slots or (engine.busy and row == len(requests) - 1):
                    for event in engine.step():
                        if event.request.error:
                            raise FloatingPointError(event.request.error)
                        bar.update(event.finish_reason is not None)
        return [reply.text for reply in replies]

    def _submit(
        self, engine: generation.Engine, row: int, context: str, given: dict[str, Any]
    ) -> generation.Request:
        options = dict(normalize_gen_kwargs(given))
        max_tokens, stops = options.pop("max_gen_toks"), filter(None, options.pop("until"))
        temperature = options.pop("temperature", 1.0)
        sampling = generation.Sampling(
            temperature=temperature if options.pop("do_sample") else 0.0,
            top_p=options.pop("top_p", 1.0),
            top_k=options.pop("top_k", None),
        )
        if options:
            raise ValueError(f"A task's generation_kwargs have {options}, which jax_rwkv lacks.")
        prompt = self._tokenizer.encode(context) or [END_OF_TEXT]
        return engine.submit(prompt, max_tokens, sampling, stop=stops, row=row)

    def _pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Space at the context's end goes with the word after it, as in lm-eval's own models."""
        encode, whole, context = self._tokenizer.encode, context + continuation, context.rstrip()
        first, both = encode(context), encode(whole)
        if both[: len(first)] != first:  # A token spans the two, and would hide part of the second.
            return first, encode(whole[len(context) :])
        return first or [END_OF_TEXT], both[len(first) :]

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        order = sorted(range(len(pairs)), key=lambda i: sum(map(len, pairs[i])))
        results: dict[int, tuple[float, bool]] = {}
        size = BATCHES_AT_ONCE * self._batch_size
        with progress_bar(len(pairs), unit=" texts", disable=not self._progress) as bar:
            for part in (order[at : at + size] for at in range(0, len(order), size)):
                contexts, continuations = zip(*(pairs[i] for i in part), strict=True)
                totals, is_greedy = generation.score(
                    self._model, contexts, continuations, batch_size=self._batch_size
                )
                if np.isnan(totals).any():
                    raise FloatingPointError("The model's logits for a task's text are not finite.")
                scores = zip(totals.tolist(), is_greedy.tolist(), strict=True)
                results.update(zip(part, scores, strict=True))
                bar.update(len(part))
        return [results[i] for i in range(len(pairs))]
