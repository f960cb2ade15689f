"""The meaning of the `implementation` argument."""

from typing import Literal, get_args

Implementation = Literal["cuda", "xla", "reference"]


def check(op: str, implementation: object) -> None:
    if implementation is not None and implementation not in get_args(Implementation):
        raise ValueError(
            f'{op}: implementation must be None, "cuda", "xla" or "reference"; '
            f"got {implementation!r}."
        )
    if implementation == "cuda":
        raise ValueError(f'{op}: there is no CUDA kernel. Use implementation="xla".')
