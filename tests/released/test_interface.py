"""Whatever a release offered is still there. A release's list is never edited."""

import ast
import re
from pathlib import Path

import pytest
from interface import public_api

LINE = re.compile(
    r"(?P<name>jax-rwkv \S+(?: -\S+)?|[\w.]+)"
    r"(?:\((?P<parameters>.*)\))?(?: \{(?P<choices>.*)\})?(?: = (?P<value>.*))?"
)


def parse(lines):
    return {found["name"]: found for found in map(LINE.fullmatch, lines)}


def parameters_of(text):
    """The positional parameters, and every parameter's default, or None, in order."""
    found = ast.parse(f"def f({text or ''}): ...").body[0].args
    positional = [parameter.arg for parameter in found.args]
    required = [None] * (len(positional) - len(found.defaults))
    defaults = dict(zip(positional, required + found.defaults, strict=True))
    defaults |= {p.arg: x for p, x in zip(found.kwonlyargs, found.kw_defaults, strict=True)}
    for stars, collector in (("*", found.vararg), ("**", found.kwarg)):
        if collector:
            defaults[stars] = ast.Constant(...)
    return positional, defaults


def is_same_default(old, new):
    if isinstance(old, ast.Call) and isinstance(new, ast.Call):  # Its class may gain fields.
        old, new = ({ast.unparse(x) for x in (call.func, *call.keywords)} for call in (old, new))
        return old <= new
    return old is None or (new is not None and ast.unparse(old) == ast.unparse(new))


def takes_every_old_call(old, new):
    (old_positional, old), (new_positional, new) = parameters_of(old), parameters_of(new)
    return (
        new_positional[: len(old_positional)] == old_positional
        and [name for name in new if name in old] == list(old)
        and all(is_same_default(old[name], new[name]) for name in old)
        and all(new[name] is not None for name in new.keys() - old.keys())
    )


def broken_promises(released, current):
    current = parse(current)
    for name, old in parse(released).items():
        new = current.get(name)
        if not (
            new
            and takes_every_old_call(old["parameters"], new["parameters"])
            and set((old["choices"] or "").split(",")) <= set((new["choices"] or "").split(","))
            and old["value"] == new["value"]
        ):
            yield f"{old[0]} is now {new[0] if new else 'gone'}"


@pytest.mark.parametrize(
    "record", sorted(Path(__file__).parent.glob("*/public_api.txt")), ids=lambda p: p.parent.name
)
def test_every_signature_and_flag_holds(record):
    assert list(broken_promises(record.read_text().splitlines(), public_api())) == []


@pytest.mark.parametrize(
    ("current", "holds"),
    [
        ("f(a, b=1, new=0, *, other=0, c=C(x=1, y=2))", True),
        ("f(a=0, b=1, c=C(x=1))", True),
        ("g(a, b=1, *, c=C(x=1))", False),
        ("f(a, new=0, b=1, *, c=C(x=1))", False),
        ("f(a, *, b=1, c=C(x=1))", False),
        ("f(a, b=2, *, c=C(x=1))", False),
        ("f(a, b, *, c=C(x=1))", False),
        ("f(a, b=1, *, c=C(x=2))", False),
        ("f(a, b=1, *, c=C(x=1), new)", False),
        ("f(a, b=1)", False),
    ],
)
def test_a_signature_may_only_grow(current, holds):
    assert any(broken_promises(["f(a, b=1, *, c=C(x=1))"], [current])) != holds


@pytest.mark.parametrize(
    ("current", "holds"), [("{a,b,c} = a", True), ("{a} = a", False), ("{a,b} = b", False)]
)
def test_a_flag_may_only_gain_choices(current, holds):
    flag = "jax-rwkv train --flag"
    assert any(broken_promises([f"{flag} {{a,b}} = a"], [f"{flag} {current}"])) != holds
