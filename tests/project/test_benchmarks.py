"""The benchmark commands run, check what they time, and render what they saved."""

import importlib
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import jax
import pytest

import jax_rwkv

ROOT = Path(__file__).parents[2]


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The commands set memory limits.
    importlib.import_module("benchmarks.__main__")
    monkeypatch.setattr("benchmarks.timing.SAMPLE_SECONDS", 1e-3)
    return importlib.import_module("benchmarks")


def test_tiny_rows_are_measured_saved_and_rendered(benchmarks, tmp_path, capsys):
    out, page = tmp_path / "run.json", tmp_path / "benchmarks.md"
    groups = ["--groups", "shapes", "step", "variants", "scan"]
    for match, count in [("slots", 1), ("(8, 4096, 64, 64)", 6)]:
        assert benchmarks.__main__.main([*groups, "--match", match, "--tiny", f"--out={out}"]) == 0
        rows = json.loads(out.read_text())["rows"]
        assert len(rows) == count
        printed = capsys.readouterr().out
        for row in rows:
            assert row["name"] in printed
            assert all(0 < error < 8e-3 for error in row["error"])
    # 7 passes over a tensor forward, and 13 backward.
    assert rows[0]["floor_ms"][1] / rows[0]["floor_ms"][0] == pytest.approx(20 / 7)

    page.write_text((ROOT / "docs" / "benchmarks.md").read_text())
    for _ in range(2):
        benchmarks.report.main([str(out), "--page", str(page)])
    assert all(page.read_text().count(f"| {row['name']} |") == 1 for row in rows)
    assert rows[0]["name"] in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


def test_stateless_rows_are_checked_and_have_xla_beside_them(benchmarks, tmp_path):
    out = tmp_path / "run.json"
    groups = ["--groups", "mm8", "mhc", "mhc-parts", "rope"]
    for match in ("mm8 (1,", "pre_op", "rope"):
        assert benchmarks.__main__.main([*groups, "--match", match, "--tiny", f"--out={out}"]) == 0
        (row,) = json.loads(out.read_text())["rows"]
        assert all(0 < error < 8e-3 for error in row["error"])
        assert len(row["peers"]["XLA"]["ms"]) == len(row["ms"]) == len(row["floor_ms"])


def test_a_tiny_model_is_timed_beside_its_limit(benchmarks, tmp_path, quick_compilation):
    out = tmp_path / "models.json"
    out.write_text('{"kept": 1}')
    models = importlib.import_module("benchmarks.models")
    models.main(["prefill", "--tiny", "--wkv=token-scan", "--unfused=gates", f"--out={out}"])
    rows = json.loads(out.read_text())
    row = rows.pop("prefill token-scan -gates")
    assert rows == {"kept": 1}
    assert row["tokens_per_second"] == pytest.approx(8e3 / row["ms"])


def test_decoding_is_timed_with_the_share_of_zeros_that_it_states(
    benchmarks, tmp_path, quick_compilation
):
    decoding, out = importlib.import_module("benchmarks.decoding"), tmp_path / "decoding.json"
    decoding.main(["--size=tiny", "--layers=1", "--most-rows=1", "--steps=1", f"--out={out}"])
    rows = json.loads(out.read_text())["rows"]
    assert [(row["zero_percent"], row["bits"]) for row in rows] == [(90, 16), (50, 16), (90, 8)]

    base = decoding.random_model(decoding.SIZES["tiny"], "bfloat16")
    x = jax.random.normal(jax.random.key(0), (1, 64, 64))
    for percent in (90, 50):
        block = decoding.variant(base, percent, 16).blocks[0]
        assert (block.ffn.key(block.ln2(x)) <= 0).mean() == pytest.approx(percent / 100, abs=0.02)


def test_a_step_is_planned_for_a_mesh(benchmarks, capsys, quick_compilation):
    mesh = f"--mesh=fsdp={jax.device_count()}"
    fit = importlib.import_module("benchmarks.fit")
    assert fit.main(["tiny,state", mesh, "--tokens=2", "--layers=1"]) == 0
    row = json.loads(capsys.readouterr().out.partition(" ")[2])
    assert row["planned_bytes"] > row["parameters"] * 2 / jax.device_count()
    assert (row["largest_gather_bytes"] >= 64 * 256 * 2) == (jax.device_count() > 1)


def test_a_wrong_result_shows_as_error(benchmarks):
    def doubled(*inputs):
        return 2 * jax_rwkv.wkv7(*inputs, implementation="cuda")[0]

    row = benchmarks.rows.Row((1, 600, 1, 64))
    arrays = benchmarks.wkv.make_inputs(row)
    result = benchmarks.wkv.measure_jax(row, doubled, doubled, [arrays], {})
    assert result["error"] == pytest.approx([1, 1], abs=0.02)


@pytest.mark.parametrize("version", [6, 5, 4])
@pytest.mark.parametrize("shape", [(2, 24, 2, 64), (2, 2, 64)], ids=["sequence", "step"])
def test_the_earlier_generations_are_checked(benchmarks, monkeypatch, version, shape):
    monkeypatch.setattr(benchmarks.wkv, "MAX_CHAIN", 1)
    row = benchmarks.rows.Row(shape, version=version, pool_factor=2)
    assert all(0 < error < 8e-3 for error in benchmarks.wkv.measure(row, 1e9)["error"])


def test_a_peer_may_lack_a_time_with_the_backward_pass(benchmarks):
    entry = {"name": "row", "ms": [1, 3], "floor_ms": [0.5, 1], "peers": {"peer": {"ms": [4.5]}}}
    assert benchmarks.report.table_rows(entry)[1][:4] == ["... peer", "4.50", "", "9.0"]
    texts = list(ElementTree.fromstring(benchmarks.report.chart("card", [entry])).itertext())
    assert {"4.50", "3.00"} <= set(texts)


def test_a_new_run_keeps_the_peers_that_it_did_not_time(benchmarks):
    def run(ms, **peers):
        return {"card": "card", "rows": [{"name": "row", "ms": [ms], "peers": peers}]}

    runs = [run(3, slow={"ms": [9]}, quick={"ms": [5]}), run(2, quick={"ms": [4]})]
    (entry,) = benchmarks.report.latest_entries(runs)
    assert entry["ms"] == [2]
    assert entry["peers"] == {"slow (earlier run)": {"ms": [9]}, "quick": {"ms": [4]}}


def test_a_kernel_is_not_classed_by_the_types_of_its_arguments(benchmarks, monkeypatch):
    times = {
        "jax_rwkv::squared_relu::product_kernel<jax_rwkv::BFloat16>": (1, 2.0),
        "jax_rwkv::forward_kernel<jax_rwkv::wkv7::Sweep>": (1, 3.0),
    }
    profile = importlib.import_module("benchmarks.profile")
    monkeypatch.setattr(profile, "kernel_times", lambda call: times)
    assert profile.breakdown(None) == {"Matrix products": 2.0, "WKV": 3.0}
