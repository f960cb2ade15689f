"""What a server is set to, and how it says no."""

import dataclasses
from typing import Any, NamedTuple

from jax_rwkv.chat import Think
from jax_rwkv.generation import Sampling
from jax_rwkv.tokenizer import Tokenizer

PATIENCE_SECONDS = 60  # For a client to send its body, and to go on reading its answer.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """A request past one of these is refused at once.

    Attributes:
      body_bytes: of one request.
      prompt_tokens: of one prompt.
      new_tokens: of one choice. A chat that names no limit gets this one.
      queue: how many choices may be open beyond the engine's slots.
    """

    body_bytes: int = 2**22
    prompt_tokens: int = 2**16
    new_tokens: int = 2**14
    queue: int = 1024

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            least = 0 if name == "queue" else 1
            if type(value) is not int or value < least:
                raise ValueError(f"Limits: {name} must be an integer from {least}; got {value!r}.")


class Settings(NamedTuple):
    name: str
    tokenizer: Tokenizer
    limits: Limits
    sampling: Sampling
    think: Think | None


class Refusal(Exception):
    """An answer in OpenAI's form of an error."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "rate_limit" if status == 429 else "server" if status >= 500 else "invalid_request"
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": f"{kind}_error", "param": param, "code": code}
        }
