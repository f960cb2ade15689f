"""A stored run of format 2 opens whole. The archive is what `COMMAND` left, on a CPU.

Never make it again: a later format gets an archive of its own.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_rwkv import checkpoint
from jax_rwkv._commands import train
from jax_rwkv.cli import main

pytestmark = pytest.mark.usefixtures("quick_compilation")

COMMAND = (
    "train --data data.jsonl --layers 1 --width 16 --head-size 16 --steps 4 --batch-size 2 "
    "--sequence-length 32 --held-out 0 --implementation reference --dtype float32 --devices 1 "
    "--checkpoints run --checkpoint-every 2 --log log --out model.pth"
)


def logged_losses():
    return [json.loads(line)["loss"] for line in Path("log/metrics.jsonl").read_text().splitlines()]


def test_a_stored_run_gives_its_model_and_goes_on_to_the_same_losses(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(Path(__file__).with_name("format-2.tar.gz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_print_sample", lambda *_: None)
    expected = logged_losses()

    assert main(f"{COMMAND} --out again.pth".split()) == 0
    assert "from step 4" in capsys.readouterr().out
    models = (checkpoint.load(name, "float32") for name in ("again.pth", "model.pth"))
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, models))

    # The third loss takes the parameters and the data's position; the fourth, the moments too.
    shutil.rmtree("run/step_4")
    assert main(f"{COMMAND} --out resumed.pth".split()) == 0
    assert "from step 2" in capsys.readouterr().out
    np.testing.assert_allclose(logged_losses(), expected, rtol=1e-4)
