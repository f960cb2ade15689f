"""`jax-rwkv generate`."""

import argparse
import dataclasses
import json
from typing import Any

from jax_rwkv._commands import _sampling, common
from jax_rwkv.tokenizer import END_OF_TEXT

PIECE_SIZE = 256
SUMMARY = "Continue a prompt, printing the text as it is generated."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    prompt = {"action": "append", "metavar": "TEXT"}
    add("--prompt", "the text to continue; repeat it for a batch", prompt, required=True)
    add("--max-tokens", "new tokens per prompt, at most", common.COUNT, default=200)
    _sampling.add_flags(add, "plain")
    add("--stop", "end before this text; may be repeated", prompt)
    ids = {"type": int, "action": "append", "metavar": "ID"}
    add("--stop-token", "also stop at this id, as at the end of text; may be repeated", ids)
    add("--seed", "for the random draws", common.SEED, default=0)
    add("--json", "print a line of JSON per prompt, with its exact text and ids", common.SWITCH)
    common.add_model_flags(add, ["bfloat16", "float16", "float32"])


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.generation import Engine

    stops, rows = [END_OF_TEXT, *(args.stop_token or [])], len(args.prompt)
    sampling = dataclasses.replace(_sampling.from_flags(args), stop_tokens=stops)
    model, tokenizer = common.load_model(args)
    # Two programs in all: compiling is most of a short run.
    shapes: dict[str, Any] = {"batch_sizes": [], "piece_shapes": [(rows, PIECE_SIZE)]}
    engine = Engine(model, tokenizer, slots=rows, cache_bytes=0, **shapes)
    options: dict[str, Any] = {"stop": args.stop or (), "seed": args.seed}
    requests = [
        engine.submit(text or [END_OF_TEXT], args.max_tokens, sampling, row=row, **options)
        for row, text in enumerate(args.prompt)
    ]
    if streams := rows == 1 and not args.json:
        common.show(args.prompt[0])
    while engine.busy:
        for event in engine.step():
            if streams:
                common.show(event.text + ("\n" if event.finish_reason else ""))
    errors = []
    for number, (prompt, request) in enumerate(zip(args.prompt, requests, strict=True), start=1):
        result = {"prompt": prompt, "text": request.text, "tokens": request.tokens}
        if request.error:
            errors.append(f"prompt {number}: {request.error}")
            result["error"] = request.error
        if args.json:
            print(json.dumps(result))
        elif not streams:
            common.show(f"--- {number} ---\n{prompt}{request.text}\n")
    if errors:
        raise FloatingPointError(" ".join(errors))
    return 0
