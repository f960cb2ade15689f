"""The README's example runs as written."""

import re
from pathlib import Path

import numpy as np


def test_the_example_gives_gradients():
    text = (Path(__file__).parents[1] / "README.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    for gradient in names["gradients"]:
        assert gradient.shape == names["r"].shape
        assert 0 < np.abs(np.asarray(gradient, np.float32)).max() < np.inf
