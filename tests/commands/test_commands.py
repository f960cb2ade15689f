"""`jax-rwkv generate` and `jax-rwkv convert`, as a user runs them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from checkpoint.helpers import tensors_of
from samples import save_constant_model, world, write_tokenizer_json

from jax_rwkv import checkpoint
from jax_rwkv.cli import main

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, *flags):
        quickest = ["--implementation", "reference"] if command == "generate" else []
        return main([command, *quickest, *map(str, flags)]), *capsys.readouterr()

    return run


def test_generate_gives_the_official_tokens_streamed_and_in_a_batch(run, reference_dir):
    expected = np.load(reference_dir / "random-v4.npz")
    prompt, greedy = bytes(expected["tokens"].tolist()).decode(), expected["greedy"].tolist()
    path = reference_dir / "checkpoints" / "random-v4.pth"
    flags = (
        "generate",
        "--model",
        path,
        "--temperature",
        0,
        "--dtype",
        "float32",
        "--prompt",
        prompt,
    )
    status, output, _ = run(*flags, "--prompt", "", "--max-tokens", 32, "--json")
    first, second = map(json.loads, output.splitlines())
    assert status == 0
    text = bytes(greedy).decode(errors="replace")
    assert first == {"prompt": prompt, "text": text, "tokens": greedy}
    assert second["prompt"] == ""

    status, output, _ = run(*flags, "--stop-token", greedy[20])
    text = bytes(greedy[: greedy.index(greedy[20])]).decode(errors="replace")
    assert output == prompt + re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text) + "\n"


def test_a_world_model_streams_split_characters_and_skips_unused_ids(run):
    pieces = world().encode("𓀁")
    assert len(set(pieces)) == len(pieces) > 1
    save_constant_model("world.pth", 65536, [65535, *pieces, 0])
    flags = "--temperature", 0, "--presence-penalty", 100
    assert run("generate", "--model", "world.pth", "--prompt", "한", *flags) == (0, "한𓀁\n", "")


def test_a_stop_string_is_matched_across_tokens_and_flags_change_a_preset(run):
    pieces = world().encode("好。\n\nUser")
    assert 261 not in pieces  # The id of a blank line.
    save_constant_model("world.pth", 65536, pieces)
    flags = "--preset", "functions", "--presence-penalty", 100, "--stop", "\n\n", "--stop", "x"
    assert run("generate", "--model", "world.pth", "--prompt", "한", *flags) == (0, "한好。\n", "")


def test_a_prompt_that_fails_does_not_end_the_others(run, reference_dir):
    model = checkpoint.load(reference_dir / "checkpoints" / "random-v4.pth", "float32")
    model.emb.embedding[...] = model.emb.embedding[...].at[ord("!")].set(3e38)
    checkpoint.save(model, "broken.pth")
    flags = "--prompt", "!", "--prompt", "a", "--temperature", 0, "--max-tokens", 2, "--json"
    status, output, errors = run("generate", "--model", "broken.pth", *flags)
    first, second = map(json.loads, output.splitlines())
    assert (status, first["tokens"], len(second["tokens"])) == (1, [], 2)
    assert errors == f"jax-rwkv generate: error: prompt 1: {first['error']}\n"
    assert "float16" not in errors


def test_a_folder_brings_its_tokenizer(run):
    Path("model").mkdir()
    write_tokenizer_json(Path("model"))
    save_constant_model("model/a.pth", 260, [259, 258])
    flags = "--prompt", "he", "--top-k", 1, "--max-tokens", 2, "--quantize"
    assert run("generate", "--model", "model", *flags) == (0, "hellollo\n", "")
    status, _, errors = run("generate", "--model", "model/a.pth", *flags)
    assert status == 1
    assert "a vocabulary of 260 tokens, which is neither" in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top-p 2", "top_p must be in 0..1; got 2.0"),
        ("--tokenizer .", "has 259 tokens, but the model only 256"),
        ("--stop-token 300", r"stop_tokens must be in 0\.\.255"),
        ("--model absent.pth", "there is no such file"),
    ],
)
def test_mistakes_in_generate(run, reference_dir, flags, message):
    write_tokenizer_json(Path())
    path = reference_dir / "checkpoints" / "random-v4.pth"
    status, _, errors = run("generate", "--model", path, "--prompt", "a", *flags.split())
    assert status == 1
    assert re.fullmatch(f"jax-rwkv generate: error: .*{message}.*\n", errors)


@pytest.mark.parametrize(
    ("folder", "name", "out"),
    [("tiny-v4", "tiny-v4", "a.safetensors"), ("tiny-v7-fla", "tiny-v7-bf16", "a.pth")],
)
def test_convert_gives_back_the_official_file(run, reference_dir, folder, name, out):
    assert run("convert", "--model", reference_dir / "hf" / folder, "--out", out)[0] == 0
    expected, written = tensors_of(reference_dir / f"checkpoints/{name}.pth"), tensors_of(Path(out))
    assert written.keys() == expected.keys()
    for key, tensor in expected.items():
        np.testing.assert_array_equal(written[key], tensor, key, strict=True)


def test_convert_replaces_a_file_only_when_told_and_able(run, reference_dir):
    tensors = tensors_of(reference_dir / "checkpoints" / "random-v4.pth")
    safetensors.numpy.save_file(tensors | {"ln_out.bias": np.full(32, 1e5)}, "a.safetensors")
    before = Path("a.safetensors").read_bytes()
    flags = "convert", "--model", "a.safetensors", "--out", "a.safetensors"
    assert "exists. Choose another --out" in run(*flags)[2]
    assert "ln_out.bias overflows float16" in run(*flags, "--overwrite", "--dtype", "float16")[2]
    assert Path("a.safetensors").read_bytes() == before
    assert run(*flags, "--overwrite", "--dtype", "float32")[0] == 0
    assert {t.dtype.name for t in tensors_of(Path("a.safetensors")).values()} == {"float32"}
