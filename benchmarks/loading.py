"""Times `checkpoint.load` on files of the 7.2B RWKV-7's shapes, and measures its host memory."""

import argparse
import json
import math
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rwkv import checkpoint
from jax_rwkv.models import Config

RANKS = {"decay_rank": 128, "rate_rank": 128, "value_rank": 96, "gate_rank": 480}
LARGE = Config(version=7, vocab_size=65_536, num_layers=32, width=4096, **RANKS)
TINY = Config(version=7, vocab_size=512, num_layers=2, width=64)
BLOCK = 2**20 - 3  # A prime, so that no two rows of a matrix are alike.
SAMPLE_SECONDS = 0.02


def resident_bytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * mmap.PAGESIZE


def random_block() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.02, BLOCK).astype(jnp.bfloat16)


def write_files(config: Config, folder: Path, suffix: str, shards: int) -> None:
    """Every tensor repeats one random block, and shards are written side by side."""
    slots = checkpoint.slots_of(checkpoint.abstract_model(config, {}))
    shapes = {name: slot.shape for name, slot in slots.items()}
    values = np.resize(random_block().view(np.uint16), max(map(math.prod, shapes.values())))
    values = values.view(jnp.bfloat16)
    arrays = {name: values[: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}
    files = {name: f"model-{n % shards}.{suffix}" for n, name in enumerate(arrays)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def write(file: str) -> None:
        checkpoint.write_arrays(
            {n: x for n, x in arrays.items() if files[n] == file}, folder / file
        )

    with ThreadPoolExecutor(shards) as threads:
        list(threads.map(write, set(files.values())))


def measure(folder: Path, quantize: bool) -> dict[str, Any]:
    before = peak = resident_bytes()
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(checkpoint.load, folder, quantize=quantize)
        while wait([loading], SAMPLE_SECONDS).not_done:
            peak = max(peak, resident_bytes())
    model = jax.block_until_ready(loading.result())
    seconds = time.perf_counter() - start

    last = model.blocks[-1].ffn.value
    row = np.float32(np.asarray(last.dense() if quantize else last.kernel[...])[:, -1])
    places = (last.out_features - 1) * last.in_features + np.arange(last.in_features)
    expected = np.float32(random_block()[places % BLOCK])
    return {
        "quantize": quantize,
        "seconds": seconds,
        "file_gb": sum(file.stat().st_size for file in folder.iterdir()) / 1e9,
        "model_gb": sum(x.nbytes for x in jax.tree.leaves(model)) / 1e9,
        "host_gb_before": before / 1e9,
        "host_gb_at_most": peak / 1e9,
        "error": float(np.linalg.norm(row - expected) / np.linalg.norm(expected)),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--format", choices=["pth", "safetensors"], default="pth")
    parser.add_argument("--shards", type=int, default=1, help="more are quicker to write")
    parser.add_argument("--folder", type=Path, help="for 14.4 GB; default: a temporary one")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the command")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        config, path = TINY if args.tiny else LARGE, Path(folder)
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(write_files, config, path, args.format, args.shards)
            jnp.zeros(1).block_until_ready()  # Starting the device is no part of a load.
            writing.result()
        card = {"card": jax.devices()[0].device_kind, "cores": len(os.sched_getaffinity(0))}
        for quantize in (False, True):
            print(json.dumps(card | measure(path, quantize)), flush=True)


if __name__ == "__main__":
    main()
