"""The flags of `jax-rwkv train` that choose its devices and processes."""

import argparse
import collections
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from jax_rwkv._commands import common
from jax_rwkv._commands.common import COUNT, SWITCH

if TYPE_CHECKING:
    from jax_rwkv.training import OneDevice


def add_arguments(add: Callable[..., None]) -> None:
    index = common.number(int, lambda n: n >= 0, "an integer from 0")
    add("--devices", "how many of each process's devices to use (default: all)", COUNT)
    add("--shard-parameters", "split the parameters and the optimiser's state over them", SWITCH)
    add("--distributed", "join the processes of a cluster that JAX can detect", SWITCH)
    add("--coordinator", "or join by hand: where process 0 listens", {"metavar": "HOST:PORT"})
    add("--processes", "with --coordinator: how many there are", COUNT)
    add("--process-id", "with --coordinator: which one this is, from 0", index)


def connect(args: argparse.Namespace) -> None:
    """Starts jax.distributed, if asked to. Nothing may have used a device yet."""
    by_hand = (args.coordinator, args.processes, args.process_id)
    if by_hand == (None, None, None) and not args.distributed:
        return
    if None in by_hand and not args.distributed:
        raise ValueError("--coordinator, --processes and --process-id go together.")
    if args.coordinator is not None and not re.fullmatch(r".+:\d+", args.coordinator):
        raise ValueError(f"--coordinator must be HOST:PORT; got {args.coordinator!r}.")
    if None not in by_hand and args.process_id >= args.processes:
        raise ValueError(f"--process-id counts from 0, so it must be below {args.processes}.")
    try:
        detection = None if args.distributed else "deactivate"
        jax.distributed.initialize(*by_hand, cluster_detection_method=detection)
    except ValueError as error:
        raise ValueError(
            f"JAX detected no cluster ({error}) Pass --coordinator, --processes and --process-id."
        ) from error


def choose(args: argparse.Namespace) -> "OneDevice":
    from jax_rwkv.training import DataParallel, OneDevice

    devices = _devices(args)
    if len(devices) == 1:
        return OneDevice()
    if idle := -args.batch_size % len(devices):
        common.warn(
            f"--batch-size {args.batch_size} does not divide among {len(devices)} devices; "
            f"{args.batch_size + idle} would take no longer."
        )
    return DataParallel(devices, shard_parameters=args.shard_parameters)


def describe(args: argparse.Namespace) -> str:
    devices, processes = _devices(args), jax.process_count()
    if len(devices) == 1:
        return str(devices[0].device_kind)
    where = f" in {processes} processes" if processes > 1 else ""
    parameters = "sharded" if args.shard_parameters else "replicated"
    return f"{len(devices)} x {devices[0].device_kind}{where}, parameters {parameters}"


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """What leaves the losses alone, but would take processes out of step if it differed."""
    flags = "devices shard-parameters remat implementation checkpoint-every held-out-every"
    named = {f"--{flag}": getattr(args, flag.replace("-", "_")) for flag in flags.split()}
    return named | {"use of --checkpoints": bool(args.checkpoints)}


def _devices(args: argparse.Namespace) -> list[Any]:
    by_process = collections.defaultdict(list)
    for device in jax.devices():
        by_process[device.process_index].append(device)
    fewest = min(map(len, by_process.values()))
    if args.devices and args.devices > fewest:
        raise ValueError(f"--devices is {args.devices}, but JAX sees only {fewest} in a process.")
    return [device for own in by_process.values() for device in own[: args.devices]]
