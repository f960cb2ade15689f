"""docs/transformations.md runs as written, and computes what it says."""

import re
from pathlib import Path

import numpy as np
import oracles
import pytest
from ops.harness import assert_close, widen


@pytest.mark.usefixtures("quick_compilation")
def test_each_example_matches_the_float64_loop():
    text, names = (Path(__file__).parents[2] / "docs/transformations.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)

    inputs, u = widen((names["inputs"], names["u"]))
    (y, state), pull_back = oracles.wkv6(*inputs, u)
    (doubled, _), _ = oracles.wkv6(*inputs, 2 * u)
    gradient = pull_back(2 * y / y.size, np.zeros_like(state))["u"]
    expected = {"y": y, "state": state, "losses": np.array([np.mean(y**2), np.mean(doubled**2)])}
    expected |= dict.fromkeys(["gradient", "sharded_gradient", "exported_gradient"], gradient)
    for name, value in expected.items():
        assert_close(names[name], value, 1e-4, name)
