"""Pins the public names, their signatures and the command's flags. Run this file to record them."""

import tomllib
from pathlib import Path

from interface import public_api

import jax_rwkv
from jax_rwkv import _versions

RECORD = Path(__file__).with_name("public_api.txt")


def test_the_public_interface_is_the_recorded_one():
    recorded, actual = set(RECORD.read_text().splitlines()), set(public_api())
    assert recorded == actual, f"If this only adds to the interface, run: python {__file__}"


def test_the_package_is_typed_and_checks_the_jax_that_it_requires():
    assert Path(jax_rwkv.__file__).with_name("py.typed").is_file()
    project = tomllib.loads((RECORD.parents[1] / "pyproject.toml").read_text())["project"]
    assert f"jax>={_versions.OLDEST_JAX}" in project["dependencies"]


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in public_api()))
