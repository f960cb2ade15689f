"""`jax-rwkv train`, as a user runs it."""

import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from jax_rwkv import checkpoint
from jax_rwkv.checkpoint._destination import save_somewhere
from jax_rwkv.cli import main
from jax_rwkv.models import RWKV, Config
from jax_rwkv.training._trainer import Trainer

SENTENCE = "the quick brown fox jumps over the lazy dog. "
TINY = "--layers 1 --width 32 --head-size 32"
SHORT = "--data text.txt --batch-size 4 --sequence-length 32"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(SENTENCE * 20)


@pytest.fixture
def train(capsys):
    def run(arguments):
        status = main(["train", *arguments.split()])
        return status, *capsys.readouterr()

    return run


def files():
    return sorted(path.name for path in Path().iterdir())


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def tiny_model(vocab_size=256):
    config = Config(version=7, vocab_size=vocab_size, num_layers=1, width=32, head_size=32)
    return RWKV(config, rngs=nnx.Rngs(0))


def test_a_model_learns_its_text_and_carries_on_from_its_file(train):
    Path("rwkv7.pth").write_text("an earlier run")
    status, output, _ = train(f"{TINY} {SHORT} --steps 150")
    assert status == 0
    assert re.search(r"implementation: +(xla|cuda)", output)
    assert re.search(r"step 150/150 .* tokens/s", output)
    assert losses(output)[0] == pytest.approx(np.log(256), abs=1)
    assert SENTENCE in output.split("sample:")[1]
    assert Path("rwkv7.pth").read_text() == "an earlier run"

    Path("next.safetensors").write_text("to be replaced")
    flags = "--from rwkv7-2.pth --steps 1 --out next.safetensors --overwrite"
    status, output, _ = train(f"{SHORT} {flags} --dtype bfloat16 --implementation reference")
    assert status == 0
    assert losses(output)[0] < 0.3
    before, after = (checkpoint.load(f, "float32") for f in ("rwkv7-2.pth", "next.safetensors"))
    change = np.abs(after.head.kernel[...] - before.head.kernel[...]).max()
    assert change == pytest.approx(0.1 * 0.5 / 32, rel=0.2)  # Adam's first step is the rate.
    assert files() == ["next.safetensors", "rwkv7-2.pth", "rwkv7.pth", "text.txt"]


def test_divergence_stops_the_run_and_keeps_finite_parameters(train):
    Path("model.pth").write_text("precious")
    flags = "--learning-rate 1e30 --out model.pth --overwrite --implementation reference"
    status, _, errors = train(f"{TINY} {SHORT} {flags}")
    assert status == 1
    assert re.search("stopped at step 2: training diverged.*lower --learning-rate", errors)
    assert Path("model.pth").read_text() == "precious"
    kept = checkpoint.load("model-step1.pth", "float32")
    assert all(np.isfinite(parameter).all() for parameter in jax.tree.leaves(kept))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_its_progress(train, monkeypatch, number):
    def interrupted_step(self, tokens):
        signal.raise_signal(number)
        return 1.0

    monkeypatch.setattr(Trainer, "step", interrupted_step)
    handler = signal.getsignal(number)
    status, _, errors = train(TINY)
    assert status == 128 + number
    assert f"received {number.name}" in errors
    assert checkpoint.load("rwkv7-step1.pth").config.width == 32
    assert signal.getsignal(number) is handler


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out taken.pth", "taken.pth exists. Choose another --out, or pass --overwrite"),
        ("--out absent/model.pth", "absent: No such file or directory"),
        ("--out model.bin", "must end in .pth or .safetensors"),
        ("--out .", "it is a folder"),
        ("--data absent.txt", "absent.txt: there is no such file or folder"),
        ("--data taken.pth", "taken.pth is binary"),
        ("--data text.txt --sequence-length 901", "has 900 bytes .* lower --sequence-length"),
        ("--width 100", "--width 100 must be a multiple of --head-size, 64"),
        ("--from text.txt", "Cannot load text.txt: it is neither"),
        ("--from taken.pth", "a vocabulary of 300 tokens; only byte-level"),
        ("--from taken.pth --layers 3", "fixes the model's sizes; drop --layers"),
    ],
)
def test_mistakes_are_reported_before_training(train, arguments, message):
    checkpoint.save(tiny_model(vocab_size=300), "taken.pth")
    status, output, errors = train(arguments)
    assert status == 1
    assert re.fullmatch(f"jax-rwkv train: error: .*{message}.*\n", errors)
    assert not losses(output)
    assert files() == ["taken.pth", "text.txt"]


@pytest.mark.parametrize("flag", ["--steps 0", "--steps 1.5", "--learning-rate nan", "--seed -1"])
def test_bad_numbers(train, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        train(flag)
    assert f"argument {flag.split()[0]}: must be" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["appeared.pth", "vanished/model.pth"])
def test_a_result_survives_changes_to_its_destination(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("appeared.pth").write_text("another run")
    model, warnings = tiny_model(), []
    saved = save_somewhere(model, Path(name), overwrite=False, warn=warnings.append)
    assert checkpoint.load(saved).config == model.config
    assert name in warnings[0]
    assert Path("appeared.pth").read_text() == "another run"


def test_models_load_lazily_and_name_the_missing_extra():
    script = """
import runpy, sys, jax_rwkv
assert "flax" not in sys.modules
sys.modules["flax"] = None  # As if it were not installed.
for name in ("models", "checkpoint", "training"):
    try:
        getattr(jax_rwkv, name)
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
runpy.run_module("jax_rwkv", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script, "train"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("need flax. Install the extra `nn`") == 4, result.stderr
    assert "Traceback" not in result.stderr
