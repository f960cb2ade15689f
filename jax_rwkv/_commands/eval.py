"""`jax-rwkv eval`."""

import argparse
import contextlib
import dataclasses
import json
import sys
from typing import Any, cast

from jax_rwkv._commands import common

SUMMARY = "Measure a model's loss on documents, or its scores on lm-eval's tasks."
ONLY_FOR = {"data": ["loss_on", "sequence_length"], "tasks": ["limit", "num_fewshot"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    shots = common.number(int, lambda n: n >= 0, "0 or more")
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    one_of = common.flag_adder(cast(Any, parser.add_mutually_exclusive_group(required=True)))
    one_of("--data", "a file or folder, as for train", common.PATH)
    tasks = {"nargs": "+", "action": "extend", "metavar": "TASK"}
    one_of("--tasks", "lm-eval's names or .yaml files, with spaces or commas between", tasks)
    add("--batch-size", "texts that are read at once", common.COUNT, default=8)
    add(
        "--sequence-length",
        "of --data, the tokens of a text that are read at once (default: 1024)",
        common.COUNT,
    )
    add("--loss-on", "of chats in --data (default: answers)", {"choices": ["answers", "all"]})
    add("--limit", "examples of each task (default: all)", common.COUNT)
    add("--num-fewshot", "solved examples before each (default: the task's)", shots)
    add("--json", "print one JSON object", common.SWITCH)
    common.add_model_flags(add, ["bfloat16", "float16", "float32"])


def run(args: argparse.Namespace) -> int:
    options = {"batch_size": args.batch_size, "progress": True}
    for kind, names in ONLY_FOR.items():
        for name in names:
            if (value := getattr(args, name)) is not None:
                if getattr(args, kind) is None:
                    raise ValueError(f"--{name.replace('_', '-')} is only for --{kind}.")
                options[name] = value
    with contextlib.redirect_stdout(sys.stderr):  # Tasks may print.
        results = _on_tasks(args, options) if args.tasks else _on_data(args, options)
    if args.json:
        print(json.dumps(results))
    elif args.tasks:
        for task, scores in results.items():
            common.show(f"{task}\n")
            _show(scores, "  ")
    else:
        _show(results, "")
    return 0


def _on_data(args: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    from jax_rwkv import training

    model, tokenizer = common.load_model(args)
    return dataclasses.asdict(training.evaluate(model, args.data, tokenizer, **options))


def _on_tasks(args: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    from jax_rwkv import harness

    tasks = [name.strip() for names in args.tasks for name in names.split(",") if name.strip()]
    return harness.evaluate(*common.load_model(args), tasks, **options)


def _show(values: dict[str, float], indent: str) -> None:
    width = max(map(len, values), default=0) + 3
    for name, value in values.items():
        shown = f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
        common.show(f"{indent}{name + ':':<{width}}{shown}\n")
