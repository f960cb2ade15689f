"""The README, the pages of docs/ and the examples run as written, and their links work."""

import functools
import re
import runpy
import shlex
from pathlib import Path

import cases
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from interface import signature
from ops.harness import assert_close, widen
from samples import save_constant_model

import jax_rwkv
from jax_rwkv import cli

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# A line such as `y = op(x, *, flag=None)` shows a signature, and is compared with the real one.
SIGNATURE = re.compile(r"^(?:[\w, ]+ = )?(?:jax_rwkv\.)?([\w.]+)(\(.*, \*, .*\))$", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def given(page):
    """What a page takes for granted: the names that it uses, and files in the current folder."""
    if page.name in ("generation.md", "serving.md"):
        save_constant_model("model.pth", 65536, range(8))  # It soon picks 0, which ends a text.
    if page.name == "mm8.md":
        x, weight = np.ones((2, 8), np.float32), np.eye(8, dtype=np.float32)
        return {"jax_rwkv": jax_rwkv, "jnp": jnp, "x": x, "weight": weight}
    return {}


@each([page for page in PAGES if blocks(page, "python")])
def test_a_pages_code_runs_and_gives_finite_arrays(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__} | given(path)
    for block in blocks(path, "python"):
        for name, shown in SIGNATURE.findall(block):
            assert shown == signature(functools.reduce(getattr, name.split("."), jax_rwkv))
        exec(compile(SIGNATURE.sub("", block), f"a block of {path.name}", "exec"), names)
    for name, value in names.items():
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, jax.Array) and not x.is_deleted():
                assert jnp.issubdtype(x.dtype, jax.dtypes.prng_key) or np.isfinite(x).all(), name
    if path.name == "README.md":
        assert [x.shape for x in names["gradients"] if x.any()] == [names["r"].shape] * 4


@each(EXAMPLES)
def test_an_example_passes_its_own_checks(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
    assert f"examples/{path.name}" in (ROOT / "README.md").read_text("utf-8")


def test_the_commands_shown_are_valid():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^(?:\w+=\S+ )*jax-rwkv (.*)", text, re.MULTILINE)
    shown = {
        cli._parser().parse_args(shlex.split(line, comments=True)).command for line in commands
    }
    assert shown >= {"train", "generate", "info"}


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    reached = {}
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
            reached.setdefault(page, set()).add(target)
    assert reached[PAGES[0]] >= {page.resolve() for page in PAGES[1:]}, "the README lacks a page"


def conversions():
    rows = re.findall(r"^\|.*`wkv\d\(.*\|$", (ROOT / "docs/migration.md").read_text(), re.MULTILINE)
    cells = [[cell.strip(" `") for cell in row.split("|")[2:-1]] for row in rows]
    return [pytest.param(*row, id=row[0].partition("(")[0]) for row in cells]


@pytest.mark.parametrize(("call", "factor", "layout", "scale", "conversion"), conversions())
def test_a_conversion_computes_what_its_row_describes(call, factor, layout, scale, conversion):
    name, sizes = conversion[:4], {"B": 2, "T": 4, "H": 2, "N": 4, "C": 4}
    inputs = getattr(cases, name).make(without=("mask", "reset"), **sizes)
    theirs = inputs | {"w": inputs.pop("log_decay"), "s": inputs.pop("state"), "N": sizes["N"]}
    if layout.startswith("[H"):
        theirs["s"] = theirs["s"][0]
    elif layout == "[B, 3, 1, C]":
        theirs["s"] = theirs["s"][:, :, None]
    maths = {"exp": np.exp, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}

    inputs = widen(inputs) | {"log_decay": np.log(eval(factor, maths | {"w": widen(theirs["w"])}))}
    if scale:
        inputs["r"] = inputs["r"] * eval(scale, dict(sizes))
    assert (layout != "none") == bool(re.search(r"\bs\b", call))
    if layout != "none":
        state = widen(theirs["s"].mT if "value, key" in layout else theirs["s"])
        inputs["state"] = state[:, :, 0] if name == "wkv4" else state.reshape(-1, *state.shape[-3:])
    (expected, _), _ = getattr(oracles, name.replace("5", "6"))(**inputs)

    op = functools.partial(getattr(jax_rwkv, name), implementation="reference")
    y, _ = eval(conversion, {name: op, "exp": jnp.exp, "sigmoid": jax.nn.sigmoid} | theirs)
    assert_close(y, expected, 1e-4, "y")
