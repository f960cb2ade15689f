"""Times the ops on the default device, prints each row as it finishes, and saves them as JSON."""

import argparse
import contextlib
import datetime
import json
import os
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

# A peer's PyTorch needs memory too, and the token scan saves a state for every token.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both spellings together.
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")

import jax

from benchmarks import report, rows, stateless, timing, wkv
from benchmarks.peers import PEERS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--groups",
        nargs="+",
        choices=[*rows.GROUPS, "all"],
        default=rows.DEFAULT_GROUPS,
        help=f"default: {' '.join(rows.DEFAULT_GROUPS)}",
    )
    parser.add_argument("--match", default="", help="only rows whose name has this text")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=PEERS,
        default=[],
        help='also time these, in "shapes" or "delta"; fla-core tunes for minutes per shape',
    )
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try the command")
    parser.add_argument("--out", type=Path, help="a JSON file; default: in benchmarks/results/")
    args = parser.parse_args(argv)
    groups = rows.GROUPS if "all" in args.groups else args.groups
    args.rows = [row for group in groups for row in rows.GROUPS[group] if args.match in row.name]
    if not args.rows:
        parser.error(f"no row of the groups {', '.join(groups)} has {args.match!r} in its name")
    return args


def describe_run(bandwidth: float, tiny: bool, peers: Sequence[str]) -> dict[str, Any]:
    device = jax.devices()[0]
    versions = {"jax": jax.__version__, "backend": " ".join(device.client.platform_version.split())}
    for name in ("jax-rwkv", *peers, *(("torch", "triton") if "fla-core" in peers else ())):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "card": device.device_kind,
        "date": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H%M%S"),
        "versions": versions,
        "copy_bytes_per_second": bandwidth,
        "tiny": tiny,
        "rows": [],
    }


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    bandwidth = timing.copy_bandwidth(2**20 if args.tiny else 2**30)
    run = describe_run(bandwidth, args.tiny, args.peers)
    card = re.sub(r"\W+", "-", run["card"]).lower()
    out = args.out or report.RESULTS / f"{card}-{run['date']}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    print(f"{run['card']}, copying at {bandwidth / 1e12:.2f} TB/s. {report.LEGEND}\n")
    print(report.text_line(report.COLUMNS))

    failures = []

    def attempt(label: str, measure: Any, *arguments: Any) -> Any:
        try:
            return measure(*arguments)
        except Exception as error:  # Device time is dear: report it, and keep the other rows.
            failures.append(label)
            print(f"{label} FAILED: {type(error).__name__}: {error}", file=sys.stderr, flush=True)

    for full_row in args.rows:
        row = full_row.tiny() if args.tiny else full_row
        family = stateless if isinstance(row, rows.StatelessRow) else wkv
        result = attempt(row.name, family.measure, row, bandwidth)
        if result is None:
            continue
        peers = result.pop("peers", {})
        for name in args.peers:
            group, measure = PEERS[name]
            takes_it = full_row in rows.GROUPS[group] and len(row.shape) == 4
            if takes_it and (measured := attempt(f"{name} on {row.name}", measure, row)):
                peers[name] = measured
        run["rows"].append({"name": row.name, **result, "peers": peers})
        for cells in report.table_rows(report.with_recorded(run["card"], run["rows"][-1])):
            print(report.text_line(cells), flush=True)
        out.write_text(json.dumps(run, indent=1) + "\n")
    if run["rows"]:
        print(f"\nSaved to {out}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
