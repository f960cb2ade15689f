"""Describes the public names, their signatures and the command's flags, a line each."""

import argparse
import functools
import importlib
import inspect
import pkgutil
import re
import typing

import jax_rwkv
from jax_rwkv import cli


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
        for key, member in sorted(members.items()):
            if key.startswith("_") and key != "__call__":
                continue
            if isinstance(member, property | functools.cached_property):
                yield f"{name}.{key}"
            elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                yield f"{name}.{key}{signature(getattr(value, key))}"


def describe_flag(flag, action):
    """With its choices and default. A number that the command fills in later is in the help."""
    choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
    stated = re.search(r"default: (\d[\d.e-]*)[,;)]", action.help or "")
    default = stated[1] if stated and action.default is None else action.default
    return flag + choices + ("" if default is None else f" = {default}")


def public_api():
    for module in public_modules():
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        yield f"jax-rwkv {name}"
        for flag, action in sorted(parser._option_string_actions.items()):
            yield f"jax-rwkv {name} {describe_flag(flag, action)}"
