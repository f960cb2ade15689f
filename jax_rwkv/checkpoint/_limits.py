"""What a file may ask for. Each limit is checked before the time or memory is spent."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jax_rwkv.checkpoint._tensors import BadCheckpointError

# The 13.3B model has 61 layers of width 4,096, and 2,019 tensors. Their pickle takes under
# 100,000 opcodes, and an optimiser's state beside them about three times as many.
LAYERS = 256
WIDTH = 2**16
TENSORS = 2**14
AXES = 8
NAME_LENGTH = 512
TABLE_BYTES = 2**21  # Of what describes tensors: a pickle, a zip's index or JSON.
OPCODES = 400_000
# Tied, repeated or compressed weights take more memory than file, but not this many times more.
EXPANSION = 16
SMALL_BYTES = 2**20
LAYER = re.compile(r"(?:blocks|layers)\.(\d+)")


def check(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadCheckpointError(f"{what} is past the limit of {limit:,}: {size:,}.")


def check_names(names: Collection[str]) -> None:
    check("the number of its tensors", len(names), TENSORS)
    check("the length of a tensor's name", max(map(len, names), default=0), NAME_LENGTH)
    layers = {match[1] for match in map(LAYER.search, names) if match}
    check("the number of its layers", len(layers), LAYERS)


def check_expansion(what: str, size: int, file_size: int) -> None:
    if size > EXPANSION * file_size + SMALL_BYTES:
        raise BadCheckpointError(
            f"{what} would take {size:,} bytes, past the limit of {EXPANSION} times the file's "
            f"{file_size:,}."
        )


def parse_json(text: bytes, name: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadCheckpointError(f"its {name} is damaged ({error}).") from error
    if not isinstance(content, dict):
        raise BadCheckpointError(f"its {name} is damaged (it is not a JSON object).")
    return content


def read_json(path: Path) -> dict[str, Any]:
    check(f"the size of its {path.name}", path.stat().st_size, TABLE_BYTES)
    return parse_json(path.read_bytes(), path.name)
