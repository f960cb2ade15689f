"""Measures the time and memory that data takes, as it grows.

    python -m benchmarks.data --megabytes 100 1000

The data is JSON Lines: seeded excerpts of Python's standard library, 2 kB on average. Each stage
runs in a process of its own, whose peak memory includes the imports.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import resource
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jax_rwkv import data, tokenizer

STAGES = "tokenise", "resume", "read an epoch"
BATCH_SIZE, SEQUENCE_LENGTH = 16, 4096


def write_records(path: Path, size: float) -> None:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text, rng = "".join(module.read_text("utf-8") for module in modules), random.Random(0)
    with open(path, "w") as file:
        while size > 0:
            start, length = rng.randrange(len(text)), int(rng.lognormvariate(7, 1.1)) + 1
            size -= file.write(json.dumps({"text": text[start : start + length]}) + "\n")


def measure(stage: str, folder: Path, tokenizer_name: str) -> str:
    chosen = tokenizer.load(tokenizer_name)
    wall, cpu = time.perf_counter(), time.process_time()
    # The first call tokenises as `prepare` does; the later ones find its files.
    dataset = data.load(folder / "data.jsonl", chosen, cache=folder / "cache")
    if stage != "tokenise":
        loader = data.Loader(dataset, BATCH_SIZE, SEQUENCE_LENGTH)
        for _ in itertools.islice(loader, 1 if stage == "resume" else loader.steps_per_epoch):
            pass
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return f"{dataset.num_tokens:,} | {stage} | {wall:.1f} | {cpu:.1f} | {megabytes:.0f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="world")
    args = parser.parse_args(argv)
    print("| Data, MB | Tokens | Stage | Wall, s | CPU, s | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with processes:
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                write_records(Path(folder, "data.jsonl"), megabytes * 1e6)
                for stage in STAGES:
                    row = processes.submit(measure, stage, Path(folder), args.tokenizer).result()
                    print(f"| {megabytes:,g} | {row} |", flush=True)


if __name__ == "__main__":
    main()
