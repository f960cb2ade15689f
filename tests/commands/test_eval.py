"""`jax-rwkv eval`, against the official runtime's logits. The tasks are local files."""

import json
import math
import types

import numpy as np
import pytest
import yaml
from serving.parrot import FAILS, HELLO, Parrot

from jax_rwkv import checkpoint, cli, generation, harness, tokenizer

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def run(reference_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def run(*flags):
        model = reference_dir / "checkpoints" / "random-v4.pth"
        return cli.main(
            ["eval", f"--model={model}", "--dtype=float32", *flags]
        ), *capsys.readouterr()

    return run


def write_task(folder, name, records, **settings):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    task |= {"doc_to_text": "text", "doc_to_target": "answer", "target_delimiter": ""}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | settings))


def asked(*arguments):
    return [types.SimpleNamespace(args=each) for each in arguments]


def test_tasks(run, reference_dir, tmp_path):
    expected = np.load(reference_dir / "random-v4.npz")
    ids, logits = expected["tokens"].tolist(), expected["logits"].astype(np.float64)
    text, scores = bytes(ids).decode(), logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    cut = text.index(" ", 5)
    total = sum(scores[at - 1, ids[at]] for at in range(len(text[:cut].encode()), len(ids)))
    metrics = [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}]
    records = [{"text": text[:cut], "answer": text[cut:]}]
    write_task(tmp_path, "rest", records, output_type="loglikelihood", metric_list=metrics)
    best = chr(max(b"wxyz", key=lambda byte: logits[-1, byte]))
    records = [{"text": text, "answer": answer} for answer in [best, *"wxyz", best]]
    choice = {"output_type": "multiple_choice", "doc_to_choice": list("wxyz")}
    write_task(tmp_path, "pick", records, **choice, metric_list=[{"metric": "acc"}])

    status, output, _ = run("--tasks", "rest.yaml,pick.yaml", "--limit", "5", "--json")
    results = json.loads(output)
    assert (status, set(results)) == (0, {"rest", "pick"})
    assert math.log(results["rest"]["perplexity"]) == pytest.approx(-total, rel=1e-4)
    assert results["pick"]["acc"] == 2 / 5
    assert run("--tasks", "pick.yaml")[1].split()[0] == "pick"


def test_data(run, tmp_path, monkeypatch):
    models, load = [], checkpoint.load
    monkeypatch.setattr(
        checkpoint, "load", lambda *a, **k: models.append(load(*a, **k)) or models[0]
    )
    texts = ["One short text.", "Another, which is longer than a row."]
    (tmp_path / "d.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    status, output, _ = run("--data", "d.jsonl", "--sequence-length", "16", "--json")
    result, ids = json.loads(output), [list(text.encode()) for text in texts]
    totals, _ = generation.score(models[0], [[0], [0]], ids, batch_size=8)
    assert (status, result["tokens"]) == (0, sum(map(len, ids)))
    assert result["loss"] == pytest.approx(-totals.sum() / result["tokens"], rel=1e-4)


def test_mistakes_are_named(run, tmp_path):
    (tmp_path / "bad.yaml").write_text("task: [")
    (tmp_path / "other.yaml").write_text("key: value")
    for flags, words in [
        (["--tasks", "bad.yaml"], "bad.yaml is no task file"),
        (["--tasks", "other.yaml"], "other.yaml is no task file"),
        (["--tasks", "missing.yaml"], "missing.yaml"),
        (["--data", "d.jsonl", "--limit", "1"], "--limit is only for --tasks"),
    ]:
        status, _, errors = run(*flags)
        assert status == 1
        assert words in errors


def test_generating_and_scoring_whole_texts():
    model = harness.LanguageModel(Parrot(), tokenizer.load("bytes"), batch_size=1)
    requests = asked(
        (HELLO, {"until": [","]}),
        ("", {"until": "", "max_gen_toks": 3}),
        ("x", {"max_new_tokens": 2, "do_sample": True, "temperature": 0.5}),
    )
    assert model.generate_until(requests) == [" Héllo", "aaa", "aa"]
    assert model.loglikelihood_rolling(asked(["ab" * 100], [""])) == pytest.approx([-5000, 0])
    # The context's last space is scored too.
    assert model.loglikelihood(asked(("x ", "a"), (f"{HELLO} ", "H"))) == [(-50, False), (0, True)]
    with pytest.raises(ValueError, match="num_beams"):
        model.generate_until(asked(("x", {"num_beams": 2})))
    with pytest.raises(FloatingPointError):
        model.generate_until(asked((FAILS, {})))
    with pytest.raises(FloatingPointError):
        model.loglikelihood(asked((FAILS, "a")))


def test_a_token_that_spans_context_and_continuation_hides_nothing():
    world = tokenizer.load("world")
    assert len(world.encode("in")) == 1
    assert harness.LanguageModel(None, world)._pair("i", "n") == tuple(map(world.encode, "in"))
