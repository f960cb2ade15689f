"""A short run of `python -m benchmarks.hold`."""

import importlib
from pathlib import Path

from serving.conftest import small_engine


def test_dropped_and_malformed_requests_harm_no_other_and_leave_nothing(model, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    hold = importlib.import_module("benchmarks.hold")
    engine = small_engine(model, 4, cache_bytes=2**16)  # Which the first round fills.
    first, last = hold.hold(engine, hold.make_cases(model, 8), 200, rounds=2)
    assert (last["right"], last["dropped"], last["refused"]) == (180, 10, 10)
    assert last["device_arrays"] <= first["device_arrays"]
