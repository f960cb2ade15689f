"""A whole job, from files to a saved model."""

import contextlib
import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any

import jax

from jax_rwkv import checkpoint, data
from jax_rwkv.models import RWKV
from jax_rwkv.tokenizer import Tokenizer
from jax_rwkv.training import _devices, _models, _processes, _rows, _settings
from jax_rwkv.training._adapters import has_tuned_state
from jax_rwkv.training._checkpoints import Checkpoints
from jax_rwkv.training._evaluation import Evaluation, evaluate
from jax_rwkv.training._job import Job, flag
from jax_rwkv.training._optimizer import optimizer, schedule
from jax_rwkv.training._output import Output
from jax_rwkv.training._run import Outcome, run
from jax_rwkv.training._trainer import Trainer

DEFAULT_OUT = Path("rwkv7.pth")
DEFAULT_STEPS = 350
DEFAULT_HELD_OUT = 0.05
MOST_HELD_OUT_BATCHES = 32
WARMUP_STEPS = 20
WRITERS: dict[str, Any] = {"out": checkpoint.save, "adapter_out": checkpoint.save_adapter}


@dataclasses.dataclass(frozen=True)
class Trained:
    """`dataset` is what `model` learned from, and `files` is where process 0 saved it."""

    model: RWKV
    tokenizer: Tokenizer
    dataset: data.Dataset
    files: list[Path]
    outcome: Outcome


def train(job: Job, output: Output | None = None) -> Trained:
    """All that `jax-rwkv train` does, but for its sample. The model is saved however a run ends.

    Raises:
      OSError, ValueError: before the first step, for a job that cannot be done.
    """
    output = output or Output()
    _devices.connect(job, output)
    with _processes.all_or_none():
        mesh = _devices.choose_mesh(job)
        targets = _choose_targets(job)
        # First, since a model can take minutes to fetch.
        for path in filter(None, (job.data, job.eval_data)):
            data.check_source(path)
    _processes.check_same(_settings.of_flags(job))

    with contextlib.ExitStack() as stack:
        folder = job.checkpoints and Path(job.checkpoints).expanduser()
        checkpoints = stack.enter_context(Checkpoints(folder)) if folder else None
        with _processes.all_or_none():
            rows = _rows.Rows(mesh)
            model, tokenizer = _models.make_model(job, mesh)
            trainable, default_rate = _models.add_trainable(model, job)
            fraction = DEFAULT_HELD_OUT if job.held_out is None else job.held_out
            fraction = 0.0 if job.eval_data else fraction
            whole, learned, held_out = _read_data(job, tokenizer, fraction, checkpoints, output)
            loader = _make_loader(job, learned, model, rows, output)
        steps = math.ceil(job.epochs * loader.steps_per_epoch) if job.epochs else job.steps
        steps, rate = steps or DEFAULT_STEPS, job.learning_rate or default_rate
        settings = _settings.of_losses(
            job, model, whole, checkpoints, held_out=fraction, learning_rate=rate, steps=steps
        )
        measured = {"--eval-data": held_out.fingerprint if held_out else None}
        _processes.check_same(settings | measured)
        _models.describe(model, trainable, job, output)
        output.report("device", f"{_devices.describe(mesh)}, computing in {job.compute_dtype}")
        shape = f"{job.batch_size} x {job.sequence_length} tokens"
        output.report("training", f"{steps:,} step(s) of {shape}, rate {rate:.2g}")
        if checkpoints:
            checkpoints.settings = settings
            with _processes.all_or_none():
                _settings.reconcile(checkpoints, job, whole, output)

        rates = schedule(rate, steps, min(WARMUP_STEPS, steps // 10))
        trainer = Trainer(
            model,
            optimizer(rates, weight_decay=job.weight_decay),
            trainable,
            mesh=mesh,
            accumulate=job.accumulate,
            max_logit_penalty=settings[_settings.PENALTY],
        )
        files: list[Path] = []
        outcome = run(
            trainer,
            loader,
            steps,
            checkpoints=checkpoints,
            checkpoint_every=job.checkpoint_every,
            log=job.log,
            rate=rates,
            measure=functools.partial(_measure, job, held_out) if held_out else None,
            measure_every=job.held_out_every,
            at_end=lambda end: files.extend(_save(trainer.model(), end, targets, job, output)),
            output=output,
        )
    return Trained(trainer.model(), tokenizer, learned, files, outcome)


def _choose_targets(job: Job) -> dict[str, Path]:
    """By the field of `WRITERS`. An adapter that is asked for alone is written alone."""
    given = {name: getattr(job, name) for name in WRITERS}
    targets = {name: Path(path).expanduser() for name, path in given.items() if path is not None}
    if len({path.resolve() for path in targets.values()}) < len(targets):
        raise ValueError("--out and --adapter-out must be two files.")
    if not targets:
        targets["out"] = DEFAULT_OUT if job.overwrite else checkpoint.free_name(DEFAULT_OUT)
    for name, path in targets.items() if jax.process_index() == 0 else ():  # No other saves.
        checkpoint.check_destination(path)
        if not job.overwrite and os.path.lexists(path):
            raise FileExistsError(
                f"{path} exists. Choose another {flag(name)}, or pass --overwrite."
            )
    return targets


def _read_data(
    job: Job, tokenizer: Tokenizer, fraction: float, checkpoints: Checkpoints | None, output: Output
) -> tuple[data.Dataset, data.Dataset, data.Dataset | None]:
    """All of the data, the part that is learned, and what is measured on."""

    def load(label: str, path: Any) -> data.Dataset:
        cache = checkpoints.folder / label.replace(" ", "-") if checkpoints else None
        dataset = data.load(path, tokenizer, cache=cache, progress=output.shows_progress)
        for line in dataset.describe_skipped():
            output.warn(line)
        output.report(label, dataset.describe())
        return dataset

    whole = load("data", job.data)
    if not whole.has_chats and whole.num_tokens < job.sequence_length:
        raise ValueError(
            f"{whole.name} has {whole.num_tokens} tokens, fewer than one sequence of "
            f"{job.sequence_length}. Give more text, or lower --sequence-length."
        )
    if job.eval_data:
        return whole, whole, load("eval data", job.eval_data)
    most = MOST_HELD_OUT_BATCHES * job.batch_size * job.sequence_length
    learned, held_out = whole.hold_out(fraction, job.sequence_length, most)
    if held_out and not held_out.num_tokens:
        return whole, whole, None
    if held_out:
        output.report("held out", f"the last {held_out.num_tokens:,} tokens")
    return whole, learned, held_out


def _make_loader(
    job: Job, dataset: data.Dataset, model: RWKV, rows: _rows.Rows, output: Output
) -> data.Loader:
    loader = data.Loader(
        dataset,
        job.batch_size,
        job.sequence_length,
        seed=job.seed,
        loss_on=job.loss_on,
        # A reset empties the state, so only a row's first document would start from a tuned one.
        packed=not has_tuned_state(model),
        share=rows.share,
    )
    output.report("an epoch", loader.describe())
    output.report("a record", f"{loader.preview()}\nWhat stands in [[ ]] is learned.")
    if idle := -job.batch_size % (rows.parts * job.accumulate):
        among = [f"{rows.parts} devices"] * (rows.parts > 1)
        among += [f"--accumulate {job.accumulate}"] * (job.accumulate > 1)
        output.warn(
            f"--batch-size {job.batch_size} does not divide among {' times '.join(among)}; "
            f"{job.batch_size + idle} would take no longer."
        )
    return loader


def _measure(job: Job, held_out: data.Dataset, model: RWKV) -> Evaluation:
    return evaluate(
        model,
        held_out,
        held_out.tokenizer,
        batch_size=math.ceil(job.batch_size / job.accumulate),
        sequence_length=job.sequence_length,
        loss_on=job.loss_on,
        balanced=not job.eval_data,
    )


def _save(
    model: RWKV, end: Outcome, targets: dict[str, Path], job: Job, output: Output
) -> list[Path]:
    files = []
    # The adapter first: it is small, and holds all that was learned.
    for name, path in sorted(targets.items()) if end.step else ():
        if end.problem:  # An unfinished model never takes the place of a finished one.
            path = checkpoint.free_name(path.with_stem(f"{path.stem}-step{end.step}"))
        place = checkpoint.save_somewhere(model, path, job.overwrite, output.warn, WRITERS[name])
        output.report("saved", str(place))
        files.append(place)
    return files
