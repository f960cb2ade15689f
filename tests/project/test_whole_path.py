"""One model from text to text. CI repeats this with the newest and the oldest dependencies."""

import json
from pathlib import Path

import pytest

from jax_rwkv.cli import main

SENTENCE = "the quick brown fox jumps over the lazy dog. "


@pytest.mark.usefixtures("quick_compilation")
def test_a_model_learns_a_sentence_and_repeats_it(tmp_path, monkeypatch, capsys):
    def run(command, *more):
        assert main([*command.split(), *more]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(SENTENCE * 20)
    run(
        "train --data text.txt --layers 1 --width 32 --head-size 32 --batch-size 4 --devices 1"
        " --sequence-length 32 --steps 120 --held-out 0 --checkpoints run --out model.pth"
        " --log log --implementation cuda"
    )
    run("convert --model model.pth --out model.safetensors")
    flags = "--temperature 0 --max-tokens 20 --json --dtype float32 --implementation cuda"
    output = run(f"generate --model model.safetensors {flags} --prompt", SENTENCE[:15])
    assert json.loads(output)["text"] == SENTENCE[15:35]
