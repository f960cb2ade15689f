"""`jax-rwkv generate`."""

import argparse
import dataclasses
import json

from jax_rwkv._commands import common
from jax_rwkv.tokenizer import END_OF_TEXT

SUMMARY = "Continue a prompt, printing the text as it is generated."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    real = {"type": float, "metavar": "X"}  # Sampling checks their ranges.
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    prompt = {"action": "append", "metavar": "TEXT"}
    add("--prompt", "the text to continue; repeat it for a batch", prompt, required=True)
    add("--max-tokens", "new tokens per prompt, at most", common.COUNT, default=200)
    add("--temperature", "0 takes the likeliest token", real, default=1.0)
    add("--top-k", "keep this many of the likeliest tokens (default: all)", common.COUNT)
    add("--top-p", "keep the likeliest tokens up to this probability", real, default=1.0)
    add("--presence-penalty", "lowers the logit of a token once used", real, default=0.0)
    add("--frequency-penalty", "lowers it again with each use", real, default=0.0)
    ids = {"type": int, "action": "append", "metavar": "ID"}
    add("--stop-token", "also stop at this id, as at the end of text; may be repeated", ids)
    add("--seed", "for the random draws", common.SEED, default=0)
    add("--json", "print a line of JSON per prompt, with its exact text and ids", common.SWITCH)
    common.add_model_flags(add, ["bfloat16", "float16", "float32"])


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.generation import Sampling, Session

    sampling = Sampling(
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        presence_penalty=args.presence_penalty,
        frequency_penalty=args.frequency_penalty,
        stop_tokens=[END_OF_TEXT, *(args.stop_token or [])],
    )
    model, tokenizer = common.load_model(args)
    vocab_size = model.config.vocab_size
    # Vocabularies are padded to a round size with ids that stand for nothing.
    sampling = dataclasses.replace(sampling, banned_tokens=range(tokenizer.vocab_size, vocab_size))
    prompts = [tokenizer.encode(text) or [END_OF_TEXT] for text in args.prompt]
    session = Session(model, seed=args.seed)

    if len(prompts) == 1 and not args.json:
        decode = tokenizer.decoder()
        common.show(args.prompt[0])
        for (token,) in session.stream(prompts, args.max_tokens, sampling):
            if token is not None and token not in sampling.stop_tokens:
                common.show(decode([token]))
        common.show(decode([], final=True) + "\n")
        return 0
    rows = session.generate(prompts, args.max_tokens, sampling)
    for number, (prompt, tokens) in enumerate(zip(args.prompt, rows, strict=True), start=1):
        text = tokenizer.decode(token for token in tokens if token not in sampling.stop_tokens)
        if args.json:
            print(json.dumps({"prompt": prompt, "text": text, "tokens": tokens}))
        else:
            common.show(f"--- {number} ---\n{prompt}{text}\n")
    return 0
