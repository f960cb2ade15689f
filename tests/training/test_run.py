"""The loop: its checkpoints, its log, and whatever stops it."""

import errno
import itertools
import json
import shutil
import signal
import struct
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from jax_rwkv.training import Checkpoints, Outcome, Output, Trainer, _checkpoints, optimizer, run
from training.bigram import VOCAB_SIZE, Bigram

pytestmark = pytest.mark.usefixtures("quick_compilation")

BATCHES = np.random.default_rng(0).integers(VOCAB_SIZE, size=(6, 2, 5))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def go(steps, batches=BATCHES, settings=None, report=None, **options):
    """Returns the outcome, and all that was said."""
    lines, trainer = [], Trainer(Bigram(), optimizer(0.1))
    output = Output(report or lines.append, lines.append)
    options = {"checkpoint_every": 2, "log": "log", "output": output} | options
    with Checkpoints("run", settings) as checkpoints:
        return run(trainer, batches, steps, checkpoints=checkpoints, **options), "\n".join(lines)


def logged(name="metrics.jsonl"):
    return [json.loads(line) for line in Path("log", name).read_text().splitlines()]


def events(path):
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def steps_kept():
    return sorted(path.name for path in Path("run").glob("step*"))


def test_the_log_has_every_step_once_as_json_and_as_events():
    assert go(6, rate=lambda step: step / 8)[0] == Outcome(6)
    whole = logged()
    assert [(line["step"], line["rate"]) for line in whole] == [(n + 1, n / 8) for n in range(6)]
    assert all(line["gradient_norm"] > 0 < line["tokens_per_second"] for line in whole)
    (path,) = Path("log").glob("events.out.tfevents.*")
    values = [(e.step, v) for e in events(path) for v in e.summary.value]
    shown = [(step, v.simple_value) for step, v in values if v.tag == "train/loss"]
    assert shown == [(line["step"], line["loss"]) for line in whole]

    shutil.rmtree("run/step_6")  # As if killed after logging step 6, and within the next line.
    with open("log/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    assert "from step 4" in go(6)[1]
    assert [(x["step"], x["loss"]) for x in logged()] == [(x["step"], x["loss"]) for x in whole]
    assert Path("log/metrics-2.jsonl").read_text().endswith('"lo')


def test_a_flipped_bit_in_any_file_is_noticed_and_the_step_before_is_used():
    go(4)
    expected = logged()[-1]["loss"]
    shutil.copytree("run/step_4", "intact")
    files = [path.relative_to("intact") for path in Path("intact").rglob("*") if path.is_file()]
    assert len(files) > 5
    for name in files:
        shutil.copytree("intact", "run/step_4", dirs_exist_ok=True)
        data = bytearray(Path("intact", name).read_bytes() or b"\0")
        data[len(data) // 2] ^= 1
        Path("run/step_4", name).write_bytes(data)
        with Checkpoints("run") as checkpoints:
            assert (checkpoints.latest.step, len(checkpoints.damaged)) == (2, 1), name

    shutil.copytree("intact", "run/step_4", ignore=shutil.ignore_patterns("checksums.json"))
    _, said = go(4)
    assert "damaged, and was moved to run/step_4" in said
    assert "from step 2" in said
    assert logged()[-1]["loss"] == expected

    for step in (2, 4):
        Path(f"run/step_{step}/learned/_METADATA").unlink()
    with pytest.raises(ValueError, match="every step in it is damaged"):
        go(4)


def test_a_second_run_on_a_folder_is_refused_until_the_first_ends():
    with Checkpoints("run"), pytest.raises(ValueError, match="Another run is using run"):
        go(2)
    assert go(2)[0] == Outcome(2)


def test_other_settings_and_later_formats_are_refused(monkeypatch):
    go(2, settings={"sizes": (1, 2)})
    assert "from step 2" in go(2, settings={"sizes": (1, 2)})[1]
    with pytest.raises(ValueError, match=r"another sizes \(\[1, 2\], not \[1, 3\]\)"):
        go(4, settings={"sizes": (1, 3)})
    with monkeypatch.context() as later_release:
        later_release.setattr(_checkpoints, "FORMAT_VERSION", 3)
        go(4)
    with pytest.raises(ValueError, match="its format version is 3"):
        go(6)
    assert steps_kept() == ["step_2", "step_4"]


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_stops_nothing_and_leaves_nothing_behind(monkeypatch):
    Path("log").mkdir()
    Path("log/metrics.jsonl").symlink_to("/dev/full")
    monkeypatch.setattr(_checkpoints, "_crc", full_disk)
    with open("/dev/full", "w", buffering=1) as output, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", output)
        outcome, said = go(4, report=print)
        with pytest.raises(OSError, match="No space"):
            output.close()
    assert outcome == Outcome(4)
    assert said.count("the log ends before step 1") == 1
    assert "step 4 is not in run, and training goes on" in said
    assert steps_kept() == []


def signalling(number, times=1):
    yield from BATCHES[:3]
    for _ in range(times):
        signal.raise_signal(number)
    yield from BATCHES[3:]


@pytest.mark.parametrize(
    ("number", "times"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGHUP, 2)]
)
def test_a_signal_stops_the_run_after_a_checkpoint(number, times):
    previous, ends = signal.signal(number, print), []
    try:
        outcome, _ = go(6, signalling(number, times), at_end=ends.append)
        assert signal.getsignal(number) is print
    finally:
        signal.signal(number, previous)
    assert ends == [outcome] == [Outcome(3, f"received {number.name}", number)]
    assert steps_kept() == ["step_2", "step_3"]


def test_under_nohup_a_hangup_stops_nothing():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert go(6, signalling(signal.SIGHUP))[0] == Outcome(6)
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(
    ("last", "problem"), [([], "the batches ran out"), ([[[1, 99]]], "the next batch is bad")]
)
def test_a_batch_that_is_missing_or_bad_loses_no_step(last, problem):
    outcome, _ = go(6, itertools.chain(BATCHES[:3], last))
    assert (outcome.step, outcome.problem[: len(problem)]) == (3, problem)
    assert steps_kept() == ["step_2", "step_3"]


def test_the_step_queued_behind_a_diverging_one_changes_nothing():
    def after(steps):
        model = Bigram()
        model.table.set_value(jnp.asarray(model.table[...]).at[1].set(np.nan))
        trainer = Trainer(model, optimizer(0.1))
        outcome = run(trainer, [[[2, 3]], [[3, 4]], [[1, 2]], [[2, 3]], [[3, 4]]], steps)
        return trainer, outcome, np.array(trainer.model().head.kernel[...])

    trainer, outcome, kernel = after(5)
    assert (outcome.step, outcome.problem[:17]) == (2, "training diverged")
    np.testing.assert_array_equal(kernel, after(2)[2])
    trainer.step([[2, 3]])
    assert (trainer.model().head.kernel[...] != kernel).any()


def test_a_closed_pipe_stops_the_run():
    def closed(_):
        raise BrokenPipeError

    assert go(6, report=closed)[0] == Outcome(1, "the output was closed")
