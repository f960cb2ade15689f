"""A reply's text, up to its first stop string."""

from collections.abc import Iterable, Sequence

from jax_rwkv.tokenizer import Decoder


def checked_stops(stop: str | Iterable[str]) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    for text in stops:
        if not isinstance(text, str):
            raise TypeError(
                f"Engine: stop must be strings; got {text!r}. Ids go in Sampling's stop_tokens."
            )
        if not text:
            raise ValueError("Engine: a stop string must not be empty.")
    return stops


class TextStream:
    """Turns tokens into text, and holds back what may be the beginning of a stop string."""

    def __init__(self, decode: Decoder, stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self._held = ""
        self.stopped = False

    def add(self, tokens: Iterable[int], final: bool) -> str:
        text = self._held + self._decode(tokens, final)
        # The one that is complete first counts, so that it does not matter where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        starts = () if final else (_start_of_partial(text, stop) for stop in self._stops)
        safe = min(starts, default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
