"""The model of a job, and the part of it that learns."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from jax_rwkv import checkpoint, data, sharding, tokenizer as tokenizers
from jax_rwkv.models import RWKV, Config
from jax_rwkv.ops.wkv7.api import default_implementation
from jax_rwkv.tokenizer import Tokenizer
from jax_rwkv.training._adapters import add_lora, add_tuned_state
from jax_rwkv.training._job import DEFAULT_LORA_RANK, DEFAULT_SIZES, Job
from jax_rwkv.training._output import Output

WORLD_VOCAB_SIZE = 65536
RATE_TIMES_WIDTH = 0.5  # Gives about the official 6e-4 at width 768.
FULL_TUNING_RATE_FRACTION = 0.1
STATE_TUNING_RATE = 0.01


def make_model(job: Job, mesh: Mesh | None) -> tuple[RWKV, Tokenizer]:
    model, tokenizer = _new(job, mesh) if job.source is None else _loaded(job, job.source, mesh)
    # A scan compiles sooner, but its copies would slow a GPU and undo what 8 bits save. Over
    # "fsdp" they are small, and only a loop keeps XLA from gathering many blocks ahead.
    is_gathered = mesh is not None and mesh.shape.get(sharding.FSDP, 1) > 1
    model.scan_layers = is_gathered or (not job.quantize and jax.default_backend() != "gpu")
    model.remat = job.remat
    return model, tokenizer


def _loaded(job: Job, source: Any, mesh: Mesh | None) -> tuple[RWKV, Tokenizer]:
    located = checkpoint.locate(source, job.revision)
    tokenizer = checkpoint.load_tokenizer(located, tokenizer=job.tokenizer)
    model = checkpoint.load(
        located,
        job.compute_dtype,
        job.quantize,
        param_dtype="float32" if job.tune == "full" else job.compute_dtype,
        implementation=job.implementation,
        adapter=job.adapter,
        lora_alpha=job.lora_alpha if job.adapter else None,
        mesh=mesh,
    )
    return model, tokenizer


def _new(job: Job, mesh: Mesh | None) -> tuple[RWKV, Tokenizer]:
    layers, width, head_size = (DEFAULT_SIZES | job.given_sizes).values()
    if width % head_size:
        raise ValueError(f"--width {width} must be a multiple of --head-size, {head_size}.")
    name = job.tokenizer or data.prepared_tokenizer(job.data) or "bytes"
    tokenizer = tokenizers.load(name)
    vocab_size = WORLD_VOCAB_SIZE if name == "world" else tokenizer.vocab_size
    config = Config(
        version=7, vocab_size=vocab_size, num_layers=layers, width=width, head_size=head_size
    )
    options: dict[str, Any] = {"dtype": job.compute_dtype, "implementation": job.implementation}
    return RWKV(config, **options, mesh=mesh, rngs=nnx.Rngs(job.seed)), tokenizer


def add_trainable(model: RWKV, job: Job) -> tuple[Any, float]:
    """Returns the filter for what learns, and its default learning rate."""
    rate = RATE_TIMES_WIDTH / model.config.width
    if job.tune == "state":
        return add_tuned_state(model), STATE_TUNING_RATE
    if job.tune == "full":
        return nnx.Param, rate * (1 if job.source is None else FULL_TUNING_RATE_FRACTION)
    if not nnx.state(model, nnx.LoRAParam):
        rank = job.lora_rank or DEFAULT_LORA_RANK
        add_lora(model, rank, rngs=nnx.Rngs(job.seed), alpha=job.lora_alpha)
    elif job.lora_rank:
        raise ValueError(
            "The LoRA of --adapter goes on learning at its own rank; drop --lora-rank."
        )
    return nnx.LoRAParam, rate


def describe(model: RWKV, trainable: Any, job: Job, output: Output) -> None:
    config, dtype = model.config, job.compute_dtype
    size = sum(parameter.size for parameter in jax.tree.leaves(nnx.state(model, trainable)))
    name = f"RWKV-{config.version}, {config.num_layers} x {config.width}"
    output.report("model", f"{name}, {size:,} parameters to train ({job.tune})")
    if job.tune != "full":
        output.report(
            "frozen", f"the rest, {'rounded to 8 bits' if job.quantize else f'in {dtype}'}"
        )
    chosen, reason = default_implementation(config.head_size or 1, dtype)
    output.report("implementation", job.implementation or f"{chosen} ({reason})")
