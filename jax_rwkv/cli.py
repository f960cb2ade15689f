"""The `jax-rwkv` command."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence

import jax

from jax_rwkv._commands import chat, common, convert, eval, generate, info, prepare, serve, train
from jax_rwkv._extras import require_nn

COMMANDS = {
    "train": train,
    "prepare": prepare,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "eval": eval,
    "convert": convert,
    "info": info,
}


def _parser() -> argparse.ArgumentParser:
    # Abbreviations would stop working whenever a flag is added.
    parser = argparse.ArgumentParser(
        prog="jax-rwkv", description="RWKV models on JAX.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command != "info":
            require_nn()
        with warnings.catch_warnings():  # The library's are shown without their source lines.
            warnings.showwarning = lambda message, *_, **__: common.warn(str(message))
            return int(args.run(args))
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        print(f"jax-rwkv {args.command}: error: {error}", file=sys.stderr)
        return 1
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        advice = "Try a smaller batch, sequence or model."
        print(f"jax-rwkv {args.command}: error: {error}\n{advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
