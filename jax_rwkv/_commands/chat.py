"""`jax-rwkv chat`."""

import argparse
import contextlib
import importlib
import secrets
import signal
import sys
import typing
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jax_rwkv import chat
from jax_rwkv._commands import _sampling, common
from jax_rwkv._commands._signals import on_signal

if TYPE_CHECKING:
    from jax_rwkv.generation import Engine, Request

SUMMARY = "Talk with a model in the terminal."
HELP = "Ctrl-C ends a reply, /new starts again, and /exit or Ctrl-D leaves."
PIECE = (1, 128)  # One shape keeps the start short, and suits a turn.


def add_think_flag(add: Callable[..., None]) -> None:
    description = "open each answer with a thought: an empty one, or of any, short or long length"
    add("--think", description, {"choices": typing.get_args(chat.Think)})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    add("--system", "the system prompt", {"metavar": "TEXT"})
    add_think_flag(add)
    add("--max-tokens", "of a reply", common.COUNT, default=4096)
    add("--seed", "for the random draws (default: a new one)", common.SEED)
    _sampling.add_flags(add, "chat")
    common.add_model_flags(add, ["bfloat16", "float16", "float32"])


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.generation import Engine

    sampling = _sampling.from_flags(args)
    seed = secrets.randbits(32) if args.seed is None else args.seed
    model, tokenizer = common.load_model(args)
    engine = Engine(model, tokenizer, slots=1, piece_shapes=[PIECE])
    opening = [{"role": "system", "content": args.system}] if args.system else []
    messages = opening
    for turn, line in enumerate(_lines()):
        if line == "/new":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:  # The engine's cache has the state after the earlier turns.
            prompt = chat.prompt(asked, tokenizer, think=args.think)
        except ValueError as error:
            common.warn(f"that was not sent: {error}")
            continue
        request = engine.submit(
            prompt, args.max_tokens, sampling, stop=chat.STOP, seed=seed, row=turn
        )
        _show_reply(engine, request, chat.ReplyReader(think=args.think))
        if request.error:
            raise FloatingPointError(request.error)
        if request.finish_reason == "length":
            common.warn(f"the reply was cut at --max-tokens {args.max_tokens}.")
        reply = chat.ReplyReader(think=args.think)(request.text, final=True)
        answer = {"content": reply.content, "reasoning_content": reply.reasoning}
        messages = [*asked, {"role": "assistant", **answer}]
    return 0


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and a history.
        print(HELP)
    while True:
        try:
            line = input("\nUser: " if is_terminal else "").strip()
        except EOFError:
            print(end="\n" if is_terminal else "")
            return
        except KeyboardInterrupt:  # One that was meant for the reply must not lose the chat.
            print(f"\n{HELP}", file=sys.stderr)
            continue
        if line == "/exit":
            return
        if line:
            yield line


def _show_reply(engine: "Engine", request: "Request", read: chat.ReplyReader) -> None:
    section = ""

    def show(reply: chat.Reply) -> None:
        nonlocal section
        for label, text in (("Thinking", reply.reasoning), ("Assistant", reply.content)):
            if text and label != section:
                common.show(f"\n\n{label}: " if section else f"\n{label}: ")
                section = label
            common.show(text)

    with on_signal(signal.SIGINT, lambda: engine.cancel(request)):
        while engine.busy:
            for event in engine.step():
                show(read(event.text))
        show(read("", final=True))
        common.show("\n" if section else "\nAssistant:\n")
