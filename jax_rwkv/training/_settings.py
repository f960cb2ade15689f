"""What a resumed run must share with the one that was stopped, and processes with each other."""

import dataclasses
from typing import Any

from flax import nnx

from jax_rwkv import data
from jax_rwkv.models import RWKV
from jax_rwkv.training._checkpoints import Checkpoints, fingerprint
from jax_rwkv.training._job import DEFAULT_LORA_RANK, Job, flag
from jax_rwkv.training._output import Output

L2_WRAP = 1e-4
PENALTY, STEPS, DATA = "--max-logit-penalty", "--steps", "--data checksum"
# Format 1 names none of these, because its runs had no choice.
FORMAT_1 = {PENALTY: 0.0, "--weight-decay": 0.1, "--lora-alpha": None, "--adapter checksum": None}


def of_flags(job: Job) -> dict[str, Any]:
    """What leaves the losses alone, but would take processes out of step if it differed."""
    values = ["devices", "shard_parameters", "remat", "implementation", "accumulate", "extend"]
    values += ["checkpoint_every", "held_out_every"]
    uses = "checkpoints", "eval_data", "out", "adapter_out"
    return (
        {flag(name): getattr(job, name) for name in values}
        | {f"use of {flag(name)}": getattr(job, name) is not None for name in uses}
        | {"--mesh": str(getattr(job.mesh, "shape", job.mesh))}
    )


def of_losses(
    job: Job, model: RWKV, dataset: data.Dataset, checkpoints: Checkpoints | None, **chosen: Any
) -> dict[str, Any]:
    """`chosen` are the values of the fields that the job may leave open."""
    names = "tune", "quantize", "batch_size", "sequence_length", "seed", "loss_on", "weight_decay"
    saved = checkpoints.latest if checkpoints else None
    usual = (FORMAT_1 | saved.settings)[PENALTY] if saved else L2_WRAP
    loras, others = nnx.state(model, nnx.LoRAParam, ...)
    return {
        **{flag(name): getattr(job, name) for name in names},
        "--lora-rank": job.lora_rank or DEFAULT_LORA_RANK,
        "--lora-alpha": job.lora_alpha,
        "--dtype": job.compute_dtype,
        "model": dataclasses.asdict(model.config),
        DATA: dataset.fingerprint,
        "--from checksum": None if job.source is None else fingerprint(others),
        "--adapter checksum": fingerprint(loras) if job.adapter else None,
        PENALTY: usual if job.max_logit_penalty is None else job.max_logit_penalty,
        **{flag(name): value for name, value in chosen.items()},
    }


def reconcile(checkpoints: Checkpoints, job: Job, dataset: data.Dataset, output: Output) -> None:
    """Restates the latest step in today's terms, and checks that this job may go on from it."""
    if (saved := checkpoints.latest) is None:
        return
    steps, settings = checkpoints.settings[STEPS], dict(saved.settings)
    if saved.format_version == 1:
        settings = FORMAT_1 | settings
        if settings[DATA] == data.format_1_checksum(job.data, dataset.tokenizer):
            settings[DATA] = dataset.fingerprint
        saved = saved._replace(position={"step": saved.step})
    planned = settings.get(STEPS, steps)
    settings[STEPS] = max(planned, steps)
    checkpoints.check(settings)
    if steps > planned and not job.extend:
        raise ValueError(
            f"Cannot resume from {checkpoints.folder}: it is of a run with another --steps "
            f"({planned}, not {steps}). To go on to step {steps}, add --extend: the rate then "
            "follows the longer run's schedule."
        )
    if saved.format_version == 1 and saved.step < steps:
        output.report(
            "batches", "differ from those that this run began with, whose packing cut records"
        )
    checkpoints.latest = saved._replace(settings=settings)
