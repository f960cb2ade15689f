"""What release 7dc93b0 stored opens whole.

Its archive holds the models and run checkpoints of the commands below, made on a CPU, and
`logits.npz`: each model's float32 logits for `tokens`.
"""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
import pytest

from jax_rwkv import checkpoint
from jax_rwkv.cli import main

pytestmark = pytest.mark.usefixtures("quick_compilation")

ARCHIVE = Path(__file__).parent / "7dc93b0" / "files.tar.gz"
COMMON = (
    "--data data.jsonl --steps 8 --batch-size 4 --sequence-length 32 --seed 1 --checkpoint-every 4"
)
RUNS = {
    "full": ("--layers 2 --width 32 --head-size 16", "full.pth"),
    "lora": ("--from full.pth --tune lora --lora-rank 4", "lora.safetensors"),
    "state": ("--from full.pth --tune state", "state.pth"),
}
ADAM_BETA2 = 0.99


@pytest.fixture(params=RUNS)
def run(request, tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


@jax.jit
def logits_of(model, tokens):
    return model(tokens)[0]


def assert_released_logits(path, run):
    with np.load("logits.npz") as released:
        logits = logits_of(checkpoint.load(path, "float32"), released["tokens"])
        np.testing.assert_allclose(logits, released[run], atol=2e-5)


def repeat(run, capsys):
    """Runs the command that made `run` again, as on its one CPU, and gives the step resumed."""
    flags = f"{COMMON} {RUNS[run][0]} --checkpoints {run} --out again.pth"
    assert main(["train", "--devices=1", "--dtype=float32", *flags.split()]) == 0
    output = capsys.readouterr().out
    step = int(re.search(r"from step (\d+)", output)[1])
    assert bool(re.search("batches: +differ", output)) == (step < 8)
    return step


def second_moments(step):
    """Adam's, by the name of their parameter."""
    reader = orbax.checkpoint.PyTreeCheckpointer()
    folder = Path(step, "learned").resolve()
    as_numpy = orbax.checkpoint.RestoreArgs(restore_type=np.ndarray)
    arguments = jax.tree.map(lambda _: as_numpy, reader.metadata(folder).item_metadata.tree)
    leaves = jax.tree.leaves_with_path(reader.restore(folder, restore_args=arguments))
    named = ((jax.tree_util.keystr(path).partition("['nu']")[2], x) for path, x in leaves)
    return {name: x for name, x in named if name}


def test_a_model_gives_the_same_logits(run):
    assert_released_logits(RUNS[run][1], run)


def test_a_finished_run_saves_the_same_model(run, capsys):
    assert repeat(run, capsys) == 8
    assert_released_logits("again.pth", run)


def test_a_stopped_run_goes_on_to_its_end_with_its_moments(run, capsys):
    shutil.rmtree(f"{run}/step_8")
    before = second_moments(f"{run}/step_4")
    assert repeat(run, capsys) == 4
    after = second_moments(f"{run}/step_8")
    assert before
    assert after.keys() == before.keys()
    # Whatever the batches are, four steps keep this much of a mean of squares.
    for name, moment in before.items():
        assert (after[name] >= 0.999 * ADAM_BETA2**4 * moment).all(), name
    assert Path("again.pth").is_file()
    settings = json.loads(Path(run, "step_8/run/metadata").read_text())["settings"]
    assert settings["--max-logit-penalty"] == 0  # As the run began.


@pytest.mark.parametrize("run", ["state"], indirect=True)
def test_a_run_still_knows_its_data(run, capsys):
    with open("data.jsonl", "a") as file:
        file.write('\n{"text": "one more"}')
    assert main(f"train {COMMON} {RUNS[run][0]} --checkpoints {run} --dtype=float32".split()) == 1
    assert "another --data checksum" in capsys.readouterr().err
