"""`jax-rwkv serve`."""

import argparse
import ipaddress
import math
import os
import signal
import urllib.parse

from jax_rwkv._commands import _sampling, common
from jax_rwkv._commands._signals import on_signal
from jax_rwkv._commands.chat import add_think_flag

SUMMARY = "Answer OpenAI's completion and chat requests over HTTP."
KEY_VARIABLE = "JAX_RWKV_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = common.flag_adder(parser)
    port = common.number(int, lambda n: 0 <= n < 2**16, "in 0..65535")
    size = common.number(float, lambda x: 0 <= x < math.inf, "0 or more")
    queue = common.number(int, lambda n: n >= 0, "0 or more")
    add("--model", common.SOURCE_HELP, common.SOURCE, required=True)
    add("--name", "that clients call the model (default: --model, as given)", common.NAME)
    add("--host", "the address to listen on", common.NAME, default="127.0.0.1")
    add("--port", "0 takes any that is free", port, default=8000)
    add("--api-key", f"that clients must send (default: ${KEY_VARIABLE}, or none)", common.NAME)
    add("--slots", "how many replies are generated at once", common.COUNT, default=64)
    add("--cache-gib", "device memory for the states after earlier texts", size, default=1.0)
    add("--max-queue", "how many more may wait", queue, default=1024)
    add("--max-body-bytes", "of a request", common.COUNT, default=2**22)
    add("--max-prompt-tokens", "of a prompt", common.COUNT, default=2**16)
    add("--max-tokens", "of a reply", common.COUNT, default=2**14)
    add_think_flag(add)
    _sampling.add_flags(add, "plain")
    common.add_model_flags(add, ["bfloat16", "float16", "float32"])


def run(args: argparse.Namespace) -> int:
    from jax_rwkv.generation import Engine
    from jax_rwkv.serving import Limits, Server

    name, sampling = args.name or args.model, _sampling.from_flags(args)
    api_key = args.api_key or os.environ.get(KEY_VARIABLE)
    limits = Limits(
        body_bytes=args.max_body_bytes,
        prompt_tokens=args.max_prompt_tokens,
        new_tokens=args.max_tokens,
        queue=args.max_queue,
    )
    model, tokenizer = common.load_model(args)
    common.report("Model", name)
    common.report("Compiling", f"for {args.slots} slots")
    server = Server(
        Engine(model, tokenizer, slots=args.slots, cache_bytes=int(args.cache_gib * 2**30)),
        name,
        host=args.host,
        port=args.port,
        api_key=api_key,
        limits=limits,
        sampling=sampling,
        think=args.think,
    )
    address = ipaddress.ip_address(str(urllib.parse.urlsplit(server.url).hostname))
    if api_key is None and not address.is_loopback:
        common.warn(f"anyone who can reach {server.url} may use the model. Set ${KEY_VARIABLE}.")
    # uvicorn raises the signal again once it has finished, which would kill the process.
    with on_signal(signal.SIGTERM, server.stop):
        common.report("Serving", f"{server.url}/v1")
        server.run()
    return 0
