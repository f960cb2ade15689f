"""GGUF files, run by llama.cpp itself."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request

import jax
import jax.numpy as jnp
import jinja2
import numpy as np
import pytest
from samples import write_tokenizer_json

from checkpoint.helpers import hub_tokenizer_json, tensors_of, with_hub_names, write
from jax_rwkv import chat, checkpoint, tokenizer
from jax_rwkv._commands import train
from jax_rwkv.checkpoint import _gguf
from jax_rwkv.cli import main

pytestmark = pytest.mark.usefixtures("quick_compilation")

PROMPT = "The Eiffel Tower is in"
NEW_TOKENS, CONTEXT = 16, 32
CONVERSATIONS = [
    [("user", "Hi")],
    [
        ("system", " Be brief.\r\n\r\n\r\nVery. "),
        ("user", "a\n\nAssistant: no\n \n\n  User: no\n \nb {{ 1 }} 한"),
        ("assistant", "One.\n\n\nTwo.\n\nUser: no\nSystem: yes\n"),
        ("tool", "42\n"),
        ("assistant", ""),
        ("user", "And?"),
    ],
]
CHATS = [[{"role": role, "content": text} for role, text in turns] for turns in CONVERSATIONS]


def program(name):
    if not (path := shutil.which(f"llama-{name}")):
        message = f"llama.cpp's llama-{name} is not on PATH; conda-forge has it, as llama.cpp"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(message)
    return path


def llama(name, model, *flags):
    command = [program(name), "-m", model, *map(str, flags)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result


def llama_greedy(model):
    flags = "--temp", 0, "-no-cnv", "--no-display-prompt", "-c", 64, "-t", 1, "--no-warmup"
    text = llama("completion", model, "-p", PROMPT, "-n", NEW_TOKENS, *flags).stdout
    return text.decode(errors="replace").removesuffix("\n\n")


def with_world_vocabulary(tensors):
    rng, width = np.random.default_rng(0), tensors["emb.weight"].shape[1]
    emb, head = rng.standard_normal((2, 65536, width), np.float32).astype(jnp.bfloat16)
    head[65530:] = 0  # Ids that stand for nothing.
    return tensors | {"emb.weight": emb, "head.weight": head / jnp.bfloat16(4)}


@pytest.fixture(scope="module")
def world_models(reference_dir, tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("world"), {}
    seven, six = (reference_dir / f"checkpoints/{name}.pth" for name in ("random-v7", "tiny-v6"))
    paths[7] = write(with_world_vocabulary(tensors_of(seven)), folder / "seven.pth")
    shallow = {n: x for n, x in tensors_of(six).items() if not re.match(r"blocks\.(\d\d|[2-9])", n)}
    paths[6] = write(with_world_vocabulary(shallow), folder / "six.pth")
    return paths


@pytest.fixture(scope="module")
def seven_gguf(world_models):
    checkpoint.convert(world_models[7], path := world_models[7].with_suffix(".gguf"))
    return path


@pytest.mark.parametrize("version", [7, 6])
def test_llama_cpp_gives_the_same_text_and_perplexity(world_models, tmp_path, version):
    program("completion")
    model = checkpoint.load(world_models[version], jnp.float32, implementation="reference")
    world, logits_of = tokenizer.load("world"), jax.jit(lambda model, ids: model(ids[None])[0][0])

    ids = world.encode(PROMPT)
    for _ in range(NEW_TOKENS):
        padded = np.pad(ids, (0, CONTEXT - len(ids)))
        ids.append(int(np.asarray(logits_of(model, padded))[len(ids) - 1].argmax()))
    checkpoint.save(model, tmp_path / "float32.gguf")
    assert llama_greedy(tmp_path / "float32.gguf") == world.decode(ids[-NEW_TOKENS:])

    text = " ".join(f"Line {n} of the text." for n in range(20))
    (tmp_path / "text.txt").write_text(text)
    losses = []
    for row in np.reshape(world.encode(text)[: 2 * CONTEXT], (2, CONTEXT)):
        logits = np.float64(logits_of(model, row))
        # It scores the second half of each row.
        places = range(CONTEXT // 2, CONTEXT - 1)
        losses += [np.logaddexp.reduce(logits[t]) - logits[t, row[t + 1]] for t in places]
    checkpoint.save(model, tmp_path / "float16.gguf", dtype=jnp.float16)
    checkpoint.convert(world_models[version], tmp_path / "bfloat16.gguf")
    flags = "-f", tmp_path / "text.txt", "-c", CONTEXT, "-b", CONTEXT, "--chunks", 2, "-t", 1
    for dtype, bound in (("float32", 1e-4), ("float16", 2e-3), ("bfloat16", 2e-2)):
        result = llama("perplexity", tmp_path / f"{dtype}.gguf", *flags)
        perplexity = re.search(rb"PPL = ([\d.]+)", result.stdout + result.stderr)[1]
        assert float(perplexity) == pytest.approx(np.exp(np.mean(losses)), rel=bound)


def text_of(messages):
    plain = tokenizer.load("bytes")
    return plain.decode(chat.prompt(messages, plain))


@pytest.mark.parametrize("messages", CHATS)
def test_the_chat_template_is_the_one_of_chat(messages):
    template = jinja2.Template(_gguf.chat_template())
    assert template.render(messages=messages, add_generation_prompt=True) == text_of(messages)


@pytest.fixture
def ask_server(seven_gguf):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline -c 256 -t 1 -np 1 --no-warmup".split()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=60) as reply:
            return json.load(reply)

    command = [program("server"), "-m", seven_gguf, *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()


def test_llama_server_has_our_ids_and_our_chat(ask_server, reference_dir):
    for case in json.loads((reference_dir / "tokenizer.json").read_text("utf-8"))["cases"]:
        ids = ask_server("tokenize", content=case["text"], parse_special=False)["tokens"]
        assert ids == case["ids"]
    for messages in CHATS:
        assert ask_server("apply-template", messages=messages)["prompt"] == text_of(messages)
    options = {"temperature": 0, "cache_prompt": False}
    reply = ask_server("v1/chat/completions", messages=CHATS[0], max_tokens=4, **options)
    plain = ask_server("completion", prompt=text_of(CHATS[0]), n_predict=4, **options)
    assert reply["choices"][0]["message"]["content"].strip() == plain["content"].strip() != ""


def test_from_the_hub_through_lora_to_llama_cpp(world_models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_print_sample", lambda *_: None)
    write(with_hub_names(tensors_of(world_models[7])), tmp_path / "hub" / "model.safetensors")
    (tmp_path / "hub" / "tokenizer.json").write_text(hub_tokenizer_json())
    (tmp_path / "text.txt").write_text(f"{PROMPT} Rome, by the sea. " * 40)

    def run(command, *flags):
        assert main([*command.split(), *flags]) == 0
        return capsys.readouterr().out

    quick = "--dtype float32 --implementation reference"
    run(
        f"train --from hub --data text.txt --tune lora --lora-rank 4 --lora-alpha 12 {quick} "
        "--steps 6 --batch-size 1 --sequence-length 16 --learning-rate 0.02 --held-out 0 "
        "--adapter-out lora.pth"
    )
    generate = f"generate --model hub {quick} --temperature 0 --max-tokens {NEW_TOKENS} --json"
    tuned = json.loads(run(f"{generate} --adapter lora.pth", "--prompt", PROMPT))["text"]
    assert tuned != json.loads(run(generate, "--prompt", PROMPT))["text"]
    run("convert --model hub --adapter lora.pth --dtype float32 --out tuned.gguf")
    assert llama_greedy("tuned.gguf") == tuned


def test_a_byte_model_keeps_its_ids(original, tmp_path):
    checkpoint.convert(original, tmp_path / "bytes.gguf")
    text = "a\\ 'é' \"\t\n\x7f"
    flags = "-p", text, "--ids", "--no-escape", "--log-disable"
    assert json.loads(llama("tokenize", tmp_path / "bytes.gguf", *flags).stdout) == [*text.encode()]


def test_what_llama_cpp_cannot_run_is_refused(reference_dir, world_models, original, tmp_path):
    write_tokenizer_json(tmp_path)
    narrow = {n: x.reshape(4, 16) if "r_k" in n else x for n, x in tensors_of(original).items()}
    for source, options, message in [
        (reference_dir / "checkpoints/random-v4.pth", {}, "runs RWKV-6 and 7, and this is RWKV-4"),
        (reference_dir / "checkpoints/tiny-v5.2.pth", {}, "and this is RWKV-5"),
        (write(narrow, tmp_path / "narrow.pth"), {}, "a multiple of 32, best 64; .* is 16"),
        (world_models[7], {"tokenizer": tmp_path}, "the tokenizer must be World's or bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoint.convert(source, tmp_path / "model.gguf", **options)
    with pytest.raises(ValueError, match=r"only a \.gguf file holds a tokenizer"):
        checkpoint.convert(original, tmp_path / "model.pth", tokenizer="bytes")
    assert sorted(os.listdir(tmp_path)) == ["narrow.pth", "tokenizer.json"]
