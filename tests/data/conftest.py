import json

import numpy as np
import pytest

from jax_rwkv import data, tokenizer


@pytest.fixture(scope="session")
def world():
    return tokenizer.load("world")


@pytest.fixture
def write(tmp_path):
    """Writes records, or texts as records, to a JSON Lines file."""

    def write(records, name="data.jsonl"):
        records = [{"text": record} if isinstance(record, str) else record for record in records]
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write


@pytest.fixture
def read(tmp_path_factory):
    """A source's documents, from the bare tokens that `prepare` writes."""

    def read(source):
        name = tmp_path_factory.mktemp("read") / "out"
        data.prepare(source, tokenizer.load("bytes"), name)
        return bytes(np.fromfile(f"{name}.bin", "<u2").tolist()).decode().split("\0")[:-1]

    return read
