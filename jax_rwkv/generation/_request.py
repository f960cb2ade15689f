"""What an engine's caller sees of a request."""

from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Request:
    """What `Engine.submit` returns, and the engine keeps up to date. It may key a dictionary.

    Attributes:
      prompt_tokens: the prompt's length.
      cached_tokens: how many of those did not have to be read.
      tokens: all that were generated, with those of a stop string or a stop token.
      text: the events' texts, joined.
      finish_reason: None until it has ended.
      error: what went wrong, if that reason is "error".
      state: with `keep_state`, the state after the prompt and `tokens`, less a stop token.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self.prompt_tokens, self.cached_tokens = prompt_tokens, 0
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.state: Any = None


class Event(NamedTuple):
    """A request's next token, or its end, or both.

    Attributes:
      token: None if the request ended without one: by an error, or with `max_tokens=0`.
      text: what can now be shown. Part of a character or of a stop string is held back.
      log_probability: the model's own for the token, before any of the sampling settings.
      finish_reason: set on the request's last event.
      alternatives: the likeliest (token, log-probability) pairs, the best first.
    """

    request: Request
    token: int | None
    text: str
    log_probability: float | None
    finish_reason: FinishReason | None
    alternatives: tuple[tuple[int, float], ...] = ()
