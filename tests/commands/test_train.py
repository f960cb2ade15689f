"""`jax-rwkv train`, as a user runs it."""

import dataclasses
import functools
import json
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoint.helpers import tensors_of
from flax import nnx

from jax_rwkv import checkpoint, cli
from jax_rwkv._commands import train as train_command
from jax_rwkv.checkpoint._destination import save_somewhere
from jax_rwkv.cli import main
from jax_rwkv.models import RWKV, Config
from jax_rwkv.training import Job, Trainer

pytestmark = pytest.mark.usefixtures("quick_compilation")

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
        status = main(["train", "--devices=1", *arguments.split()])
        return status, *capsys.readouterr()

    return run


def files():
    return sorted(path.name for path in Path().iterdir())


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\d\S+)", output)]


@functools.cache
def tiny_model(vocab_size=256):
    config = Config(version=7, vocab_size=vocab_size, num_layers=1, width=32, head_size=32)
    return RWKV(config, rngs=nnx.Rngs(0))


def test_a_model_learns_its_text_and_carries_on_from_its_file(train):
    Path("rwkv7.pth").write_text("an earlier run")
    status, output, _ = train(f"{TINY} {SHORT} --steps 150 --held-out 0")
    assert status == 0
    assert re.search(r"implementation: +(xla|cuda)", output)
    assert re.search(r"step 150/150 .* tokens/s", output)
    assert losses(output)[0] == pytest.approx(np.log(256), abs=1)
    assert SENTENCE in output.split("sample:")[1]
    assert Path("rwkv7.pth").read_text() == "an earlier run"

    Path("next.safetensors").write_text("to be replaced")
    flags = "--from rwkv7-2.pth --steps 1 --out next.safetensors --overwrite --held-out 0"
    status, output, _ = train(f"{SHORT} {flags} --dtype bfloat16 --implementation reference")
    assert status == 0
    assert losses(output)[0] < 0.3
    before, after = (checkpoint.load(f, "float32") for f in ("rwkv7-2.pth", "next.safetensors"))
    change = np.abs(after.head.kernel[...] - before.head.kernel[...]).max()
    assert change == pytest.approx(0.1 * 0.5 / 32, rel=0.2)  # Adam's first step is the rate.
    assert files() == ["next.safetensors", "rwkv7-2.pth", "rwkv7.pth", "text.txt"]


def held_out_losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss: +(\S+)", output)]


@pytest.fixture
def tune(train, reference_dir, monkeypatch):
    """Fine-tunes on short documents, without the sample, which would take a compilation more."""
    monkeypatch.setattr(train_command, "_print_sample", lambda *_: None)
    records = (json.dumps({"text": f"{n % 7} and {n % 5}"}) for n in range(200))
    Path("data.jsonl").write_text("\n".join(records))
    common = "--data data.jsonl --batch-size 4 --sequence-length 16 --dtype float32"

    def run(name, flags, layers=1):
        tensors = tensors_of(reference_dir / "checkpoints" / f"{name}.pth")
        kept = {
            k: v for k, v in tensors.items() if not re.match(rf"blocks\.(?![0-{layers - 1}]\.)", k)
        }
        safetensors.numpy.save_file(kept, "start.safetensors")
        return train(f"--from start.safetensors {common} {flags}")

    return run


@pytest.mark.parametrize(
    ("name", "layers", "flags", "changed"),
    [
        ("random-v4", 1, "--tune full --remat", "."),
        ("random-v4", 1, "--tune lora --quantize", r"(receptance|key|value|output|head)\.weight"),
        ("random-v4", 3, "--tune state --learning-rate 0.1", "tuned_state"),
        (
            "tiny-v6",
            1,
            "--tune lora --lora-rank 4 --implementation reference",
            r"(receptance|key|value|output|gate)\.weight",
        ),
        ("random-v7", 1, "--tune state --implementation reference", "time_state"),
    ],
)
def test_each_kind_of_tuning_lowers_the_held_out_loss(tune, name, layers, flags, changed):
    status, output, _ = tune(name, f"{flags} --steps 30 --out tuned.pth", layers)
    assert status == 0
    before, after = held_out_losses(output)
    assert after < before - 0.5

    old, new = tensors_of(Path("start.safetensors")), tensors_of(Path("tuned.pth"))
    differing = {key for key in new if not np.array_equal(new[key], old.get(key))}
    assert differing == {key for key in new if re.search(changed, key)}


def test_a_killed_run_resumes_to_the_same_losses(tune, monkeypatch):
    step, seen = Trainer.step, []

    def step_until_killed(self, tokens):
        if len(seen) == 6 + 5:
            seen.append("killed")
            raise SystemExit  # Nothing catches it, so nothing is saved.
        seen.append(float(step(self, tokens)))
        return seen[-1]

    monkeypatch.setattr(Trainer, "step", step_until_killed)
    flags = "--tune lora --steps 6 --held-out 0 --checkpoint-every 2 --implementation reference"
    assert tune("random-v4", f"{flags} --out whole.pth")[0] == 0
    flags += " --checkpoints run --out resumed.pth"
    with pytest.raises(SystemExit):
        tune("random-v4", flags)
    Path("run/step_6.orbax-checkpoint-tmp/learned").mkdir(parents=True)  # As if killed in a save.

    assert "with another --seed (0, not 1)" in tune("random-v4", f"{flags} --seed 1")[2]
    assert "another --data checksum" in tune("random-v4", f"{flags} --data text.txt")[2]
    assert "another --weight-decay" in tune("random-v4", f"{flags} --weight-decay 0")[2]

    status, output, _ = tune("random-v4", flags)
    assert status == 0
    assert re.search("resumed: +from step 4", output)
    assert seen[6:] == [*seen[:5], "killed", *seen[4:6]]
    assert Path("resumed.pth").read_bytes() == Path("whole.pth").read_bytes()
    assert sorted(path.name for path in Path("run").glob("step*")) == ["step_4", "step_6"]

    flags += " --steps 7 --out longer.pth"
    assert "(6, not 7). To go on to step 7, add --extend" in tune("random-v4", flags)[2]
    assert re.search("from step 6.*step 7/7", tune("random-v4", f"{flags} --extend")[1], re.DOTALL)


def test_a_model_tuned_on_chats_answers_in_the_template(train):
    answers = {"Fruit?": "Pear.", "Tree?": "Oak."}
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in answers.items()
    ]
    records = [json.dumps({"messages": messages}) for messages in turns]
    too_long = json.dumps({"instruction": "long " * 20, "output": "no"})
    Path("chats.jsonl").write_text("\n".join([*records * 8, too_long]))
    Path("unseen.jsonl").write_text("\n".join(records))
    flags = "--data chats.jsonl --eval-data unseen.jsonl --epochs 50 --log log --accumulate 2"
    status, output, _ = train(f"{TINY} {SHORT} {flags} --implementation reference")
    assert status == 0
    assert r"User: Fruit?\n\nAssistant:[[ Pear.\n\n<0>]]" in output
    assert "1 chat(s) too long" in output
    assert output.endswith("sample:\nUser: Fruit?\n\nAssistant: Pear.\n")

    steps, evaluations = (
        [json.loads(line) for line in Path("log", name).read_text().splitlines()]
        for name in ("metrics.jsonl", "eval.jsonl")
    )
    assert [line["step"] for line in steps] == list(range(1, 50 * 4 + 1))
    assert max(line["rate"] for line in steps) == pytest.approx(0.5 / 32)
    assert [line["step"] for line in evaluations] == [0, 200]
    assert evaluations[1]["bytes"] == len(" Pear.\n\n Oak.\n\n")
    assert evaluations[1]["loss"] < 0.02  # Which takes reading the question.


def test_an_adapter_is_saved_alone_and_goes_on_learning(tune):
    flags = "--tune lora --implementation reference --steps 6"
    _, first, _ = tune("random-v4", f"{flags} --lora-alpha 32 --adapter-out a.safetensors")
    _, second, _ = tune("random-v4", f"{flags} --adapter a.safetensors --adapter-out b.pth")
    assert files() == ["a.safetensors", "b.pth", "data.jsonl", "start.safetensors", "text.txt"]
    start, middle = held_out_losses(first)
    resumed, end = held_out_losses(second)
    assert start > middle == resumed > end


def test_the_flags_are_the_fields_of_a_job():
    flags = vars(cli._parser().parse_args(["train"]))
    del flags["command"], flags["run"]
    assert flags == dataclasses.asdict(Job())
    with pytest.raises(ValueError, match="--batch-size must be a positive integer; got 0"):
        Job(batch_size=0)


def test_divergence_stops_the_run_and_keeps_finite_parameters(train):
    Path("model.pth").write_text("precious")
    flags = (
        "--learning-rate 1e30 --out model.pth --overwrite --implementation reference --held-out 0"
    )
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
        self.gradient_norm = 1.0
        return 1.0

    monkeypatch.setattr(Trainer, "step", interrupted_step)
    handler = signal.getsignal(number)
    status, _, errors = train(f"{TINY} --held-out 0")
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
        ("--data text.txt --sequence-length 901", "has 900 tokens, .* lower --sequence-length"),
        ("--width 100", "--width 100 must be a multiple of --head-size, 64"),
        ("--from text.txt", "Cannot load text.txt: it is neither"),
        ("--from taken.pth", "a vocabulary of 300 tokens, .* --tokenizer"),
        ("--tune lora", "--tune lora needs a model to start from"),
        ("--from taken.pth --quantize", "--quantize needs --tune lora or state"),
        ("--from taken.pth --lora-rank 4", "--lora-rank needs --tune lora"),
        ("--from taken.pth --layers 3", "fixes the model's sizes; drop --layers"),
        ("--adapter a.pth", "--adapter and --revision need --from"),
        ("--adapter-out a.pth", "--adapter-out needs --tune lora or state"),
        ("--from a --tune lora --adapter-out taken.pth", "Choose another --adapter-out"),
        ("--from a --tune lora --adapter-out a.pth --out ./a.pth", "must be two files"),
        ("--steps 3 --epochs 1", "--steps or --epochs, not both"),
        ("--accumulate 9", "cannot split a --batch-size of 8"),
        ("--eval-data absent.txt", "absent.txt: there is no such file"),
        ("--mesh fsdp=3", "must multiply to the number of devices, which is 1"),
        ("--devices 99", "--devices is 99, but JAX sees only"),
        ("--processes 2", "--coordinator, --processes and --process-id go together"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "must be below 2"),
    ],
)
def test_mistakes_are_reported_before_training(train, arguments, message):
    checkpoint.save(tiny_model(vocab_size=300), "taken.pth")
    status, output, errors = train(arguments)
    assert status == 1
    assert re.fullmatch(f"jax-rwkv train: error: .*{message}.*\n", errors)
    assert not losses(output)
    assert files() == ["taken.pth", "text.txt"]


@pytest.mark.parametrize(
    "flag",
    [
        "--steps 0",
        "--steps 1.5",
        "--learning-rate nan",
        "--seed -1",
        "--mesh tp=2",
        "--mesh data=2,data=4",
    ],
)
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
for name in ("nn", "models", "checkpoint", "generation", "training"):
    try:
        getattr(jax_rwkv, name)
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
runpy.run_module("jax_rwkv", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script, "train"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("need flax. Install the extra `nn`") == 6, result.stderr
    assert "Traceback" not in result.stderr
