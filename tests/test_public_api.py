"""Pins the public names, their signatures and the command's flags. Run this file to record them."""

import argparse
import importlib
import inspect
import pkgutil
import re
import tomllib
import typing
from pathlib import Path

import jax_rwkv
from jax_rwkv import _versions, cli

RECORD = Path(__file__).with_name("public_api.txt")
# The members of public classes that the manual describes.
MEMBERS = (
    *("__call__", "empty_state", "initial_state", "features"),
    *("generate", "stream", "state", "encode", "decode", "decoder"),
)


def public_modules():
    """Those that have an `__all__`, and no private part in their name."""
    found = (module.name for module in pkgutil.walk_packages(jax_rwkv.__path__, "jax_rwkv."))
    modules = [importlib.import_module(name) for name in found if "._" not in name]
    return [module for module in (jax_rwkv, *modules) if hasattr(module, "__all__")]


def signature(function):
    """Without annotations, and with classes by name: Python and JAX versions print them apart."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", text)


def describe(name, value):
    if inspect.ismodule(value):
        yield name
    elif not callable(value) or typing.get_origin(value):
        yield f"{name} = {value!r}"
    elif not inspect.isclass(value):
        yield name + signature(value)
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("jax_rwkv")]
        members = {key: member for base in reversed(ours) for key, member in vars(base).items()}
        is_protocol = getattr(value, "_is_protocol", False)
        constructor = None if is_protocol else members.get("__init__")
        if hasattr(value, "_fields"):
            yield f"{name}({', '.join(value._fields)})"
        else:
            yield name + (signature(constructor) if constructor else "")
        for key in filter(members.get, MEMBERS):
            yield f"{name}.{key}{signature(members[key]) if callable(members[key]) else ''}"


def public_api():
    for module in public_modules():
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        yield f"jax-rwkv {name}"
        yield from sorted(f"jax-rwkv {name} {flag}" for flag in parser._option_string_actions)


def test_the_public_interface_is_the_recorded_one():
    recorded, actual = set(RECORD.read_text().splitlines()), set(public_api())
    assert recorded == actual, f"If this only adds to the interface, run: python {__file__}"


def test_the_package_is_typed_and_checks_the_jax_that_it_requires():
    assert Path(jax_rwkv.__file__).with_name("py.typed").is_file()
    project = tomllib.loads((RECORD.parents[1] / "pyproject.toml").read_text())["project"]
    assert f"jax>={_versions.OLDEST_JAX}" in project["dependencies"]


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in public_api()))
