"""Renders saved results into the tables of docs/benchmarks.md and a chart beside it."""

import argparse
import collections
import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.rows import GROUPS, RECORDED, RECORDED_CARD

RESULTS = Path(__file__).parent / "results"
MODELS = RESULTS / "h100-models.json"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


COLUMNS = ("Call", "Time, ms", "Floor, ms", "x floor", "Error", "Extra memory, GB")
WIDTHS = (44, 16, 16, 12, 19, 0)
LEGEND = "Times are forward / with backward; errors are output / worst gradient."

Entry = dict[str, Any]


def table_rows(entry: Entry) -> list[list[str]]:
    """The cells of our line, then of each peer's."""

    def pair(values: Iterable[float], style: str) -> str:
        return " / ".join(format(value, style) for value in values)

    def cells(name: str, result: Entry) -> list[str]:
        # A peer may have no time with the backward pass.
        multiples = (ms / floor for ms, floor in zip(result["ms"], entry["floor_ms"], strict=False))
        return [
            name,
            " / ".join(map(_figure, result["ms"])),
            " / ".join(map(_figure, result.get("floor_ms", []))),
            pair(multiples, ".1f"),
            pair(result.get("error", []), ".1e"),
            f"{result['extra_bytes'] / 1e9:.2f}" if "extra_bytes" in result else "",
        ]

    peers = [cells(f"... {name}", result) for name, result in entry["peers"].items()]
    return [cells(entry["name"], entry), *peers]


def text_line(cells: Sequence[str]) -> str:
    return " ".join(cell.ljust(width) for cell, width in zip(cells, WIDTHS, strict=True)).rstrip()


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def with_recorded(card: str, entry: Entry) -> Entry:
    """Adds the figures on record for this card, of the peers that were not timed beside it."""
    recorded = {
        f"{peer} (recorded)": {"ms": times}
        for peer, figures in RECORDED.items()
        for row, times in figures.items()
        if card == RECORDED_CARD and row.name == entry["name"] and peer not in entry["peers"]
    }
    return entry | {"peers": entry["peers"] | recorded}


def latest_entries(runs: Sequence[Entry]) -> list[Entry]:
    """The newest measurement of each row, and of each of its peers. `runs` are oldest first."""
    entries: dict[str, Entry] = {}
    timed: dict[str, Entry] = collections.defaultdict(dict)  # Each row's peers.
    for run in runs:
        for entry in run["rows"]:
            peers = timed[entry["name"]]
            peers |= entry["peers"]
            earlier = peers.keys() - entry["peers"].keys()
            merged = with_recorded(run["card"], entry | {"peers": peers})
            merged["peers"] = {
                name + " (earlier run)" * (name in earlier): result
                for name, result in merged["peers"].items()
            }
            entries[entry["name"]] = merged
    order = [row.name for group in GROUPS.values() for row in group]
    return sorted(entries.values(), key=lambda e: [*order, e["name"]].index(e["name"]))


def markdown(runs: Sequence[Entry]) -> str:
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    lines = [cells for entry in latest_entries(runs) for cells in table_rows(entry)]
    return (
        f"{runs[-1]['card']}, where a copy runs at {runs[-1]['copy_bytes_per_second'] / 1e12:.2f} "
        f"TB/s; {', '.join(f'{name} {version}' for name, version in versions.items())}.\n"
        f"{LEGEND}\n\n{_table(COLUMNS, lines)}"
    )


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def model_tables(rows: Entry) -> str:
    """The rows that `benchmarks.models` saved, then the parts of a training step."""

    def cells(name: str, row: Entry) -> list[str]:
        speed, limit = row["tokens_per_second"], row["limit"]
        return [
            name.removesuffix(" kernel").replace(" ", ", on ", 1),
            str(row["batch"]),
            f"{speed:,.0f}",
            f"{limit:,.0f}",
            f"{speed / limit:.1%}",
            f"{row['compile_seconds']:.0f}",
        ]

    columns = "Work", "Batch", "Tokens/s", "Limit", "Share", "Compiling, s"
    step = rows["train kernel"]
    parts = [[part, _figure(ms)] for part, ms in step["breakdown_ms"].items()]
    return "\n\n".join(
        [
            _table(columns, (cells(*item) for item in sorted(rows.items()))),
            _table(("One training step", "ms"), [*parts, ["By the clock", _figure(step["ms"])]]),
        ]
    )


def replace_section(page: str, name: str, content: str) -> str:
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    before, has_start, rest = page.partition(start)
    _, has_end, after = rest.partition(end)
    if not (has_start and has_end):
        raise SystemExit(f"The page must hold the lines {start} and {end}")
    return f"{before}{start}\n{content}\n{end}{after}"


def chart(card: str, entries: Sequence[Entry]) -> str:
    """A bar per library and shape, forward on the left and with backward on the right."""
    panels, bar_width, line = {"forward": 170, "with backward": 500}, 260, 18
    parts, y = [], 24

    def text(x: float, y: int, content: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>')

    text(12, y, f"Milliseconds on {card}; shorter is better", 'font-weight="bold"')
    for entry in entries:
        y += 2 * line
        text(12, y, entry["name"], 'font-weight="bold"')
        for title, left in panels.items():
            text(left + bar_width, y, title, 'fill="#666" text-anchor="end"')
        bars = [("jax-rwkv", entry["ms"], "#1f6fd0")]
        bars += [(name, peer["ms"], "#9aa3ad") for name, peer in entry["peers"].items()]
        bars += [("memory floor", entry["floor_ms"], "#d5dae0")]
        for name, times, colour in bars:
            y += line
            text(12, y, name)
            for panel, left in enumerate([*panels.values()][: len(times)]):
                longest = max(other[panel] for _, other, _ in bars if len(other) > panel)
                width = bar_width * times[panel] / longest
                parts.append(
                    f'<rect x="{left}" y="{y - 11}" width="{width:.1f}" height="13" '
                    f'fill="{colour}"/>'
                )
                text(left + width + 5, y, _figure(times[panel]))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{y + line}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: benchmarks/results/*.json")
    parser.add_argument("--page", type=Path, default=PAGE, help="default: docs/benchmarks.md")
    args = parser.parse_args(argv)

    saved = [json.loads(path.read_text()) for path in args.files or RESULTS.glob("*.json")]
    # Only the runs of `python -m benchmarks` say whether they are tiny.
    runs = [run for run in saved if "tiny" in run and (args.files or not run["tiny"])]
    runs.sort(key=lambda run: run["date"])
    cards = sorted({run["card"] for run in runs})
    if len(cards) != 1:
        parser.error(f"needs results from exactly one card; found {', '.join(cards) or 'none'}")
    page = replace_section(args.page.read_text(), "results", markdown(runs))
    args.page.write_text(
        replace_section(page, "models", model_tables(json.loads(MODELS.read_text())))
    )
    plain = [e for e in latest_entries(runs) if re.fullmatch(r"wkv7 \(.*\)", e["name"])]
    args.page.with_suffix(".svg").write_text(chart(cards[0], plain))


if __name__ == "__main__":
    main()
