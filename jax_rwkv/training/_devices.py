"""Joins a job's processes, and chooses its mesh."""

import collections
import os
import re
from typing import Any

import jax
from jax.sharding import Mesh

from jax_rwkv import sharding
from jax_rwkv.training._job import Job
from jax_rwkv.training._output import Output


def connect(job: Job, output: Output) -> None:
    """Starts jax.distributed, if asked to. Nothing may have used a device yet."""
    address, count, index = by_hand = job.coordinator, job.processes, job.process_id
    if by_hand == (None, None, None) and not job.distributed:
        return
    if None in by_hand and not job.distributed:
        raise ValueError("--coordinator, --processes and --process-id go together.")
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"--coordinator must be HOST:PORT; got {address!r}.")
    if count is not None and index is not None and index >= count:
        raise ValueError(f"--process-id counts from 0, so it must be below {count}.")
    try:
        jax.distributed.initialize(
            *by_hand,
            local_device_ids=_gpus_of_a_slurm_node(output) if job.distributed else None,
            cluster_detection_method=None if job.distributed else "deactivate",
        )
    except ValueError as error:
        raise ValueError(
            f"JAX detected no cluster ({error}) Pass --coordinator, --processes and --process-id."
        ) from error


def _gpus_of_a_slurm_node(output: Output) -> list[int] | None:
    """JAX gives each Slurm task one GPU. A task that is alone on its node should have them all."""
    setting = os.environ.get
    tasks, nodes = setting("SLURM_NTASKS"), setting("SLURM_STEP_NUM_NODES", setting("SLURM_NNODES"))
    if tasks is None or tasks != nodes or setting("JAX_LOCAL_DEVICE_IDS"):
        return None
    if visible := setting("CUDA_VISIBLE_DEVICES"):
        return list(range(len(visible.split(","))))
    if count := setting("SLURM_GPUS_ON_NODE"):
        return list(range(int(count)))
    output.warn(
        "Slurm names no GPUs for this task, so JAX takes one at most. For more, set "
        "JAX_LOCAL_DEVICE_IDS=0,1,..., or start a task for each GPU."
    )
    return None


def choose_mesh(job: Job) -> Mesh | None:
    """None for a single device."""
    if isinstance(job.mesh, Mesh):
        sharding.check_mesh(job.mesh)
        return job.mesh
    devices = _devices(job)
    sizes = job.mesh or {sharding.FSDP if job.shard_parameters else sharding.DATA: len(devices)}
    if unknown := set(sizes) - set(sharding.MESH_AXES):
        raise ValueError(f"--mesh has the axes data, fsdp and model; got {min(unknown)!r}.")
    mesh = sharding.make_mesh(**sizes, devices=devices)
    return mesh if mesh.size > 1 else None


def describe(mesh: Mesh | None) -> str:
    if mesh is None:
        return str(jax.devices()[0].device_kind)
    where = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1}
    parameters = "replicated" if set(sizes) <= {sharding.DATA} else "sharded"
    layout = ",".join(f"{axis}={size}" for axis, size in sizes.items())
    kind = mesh.devices.flat[0].device_kind
    return f"{mesh.size} x {kind}{where}, parameters {parameters} ({layout})"


def _devices(job: Job) -> list[Any]:
    by_process = collections.defaultdict(list)
    for device in jax.devices():
        by_process[device.process_index].append(device)
    fewest = min(map(len, by_process.values()))
    if job.devices and job.devices > fewest:
        raise ValueError(f"--devices is {job.devices}, but JAX sees only {fewest} in a process.")
    return [device for own in by_process.values() for device in own[: job.devices]]
