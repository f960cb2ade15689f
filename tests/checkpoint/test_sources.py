"""Loading from folders, shards, other projects' layouts and the Hugging Face cache."""

import functools
import json
import shutil

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jax_rwkv import checkpoint

load_once = functools.cache(checkpoint.load)


@pytest.fixture
def assert_loads_as(reference_dir):
    def check(source, name):
        official = load_once(reference_dir / "checkpoints" / f"{name}.pth", jnp.float32)
        jax.tree.map(np.testing.assert_array_equal, checkpoint.load(source, jnp.float32), official)

    return check


@pytest.fixture
def sharded(reference_dir, tmp_path):
    """transformers' RWKV-4 in two shards."""
    tensors = safetensors.numpy.load_file(reference_dir / "hf/tiny-v4/model.safetensors")
    folder = tmp_path / "sharded"
    folder.mkdir()
    weight_map = {name: f"model-{i % 2 + 1}-of-2.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        safetensors.numpy.save_file(part, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shutil.copyfile(reference_dir / "hf/tiny-v4/config.json", folder / "config.json")
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts files in an offline Hugging Face cache, laid out as a download leaves them."""
    assert huggingface_hub.constants.HF_HUB_OFFLINE
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)

    def add(repository, files):
        root, commit = tmp_path / "hub" / f"models--{repository.replace('/', '--')}", "a" * 40
        for folder in ("blobs", "refs", f"snapshots/{commit}"):
            (root / folder).mkdir(parents=True)
        (root / "refs" / "main").write_text(commit)
        for number, file in enumerate(files):
            blob = shutil.copyfile(file, root / "blobs" / f"{number:040}")
            (root / "snapshots" / commit / file.name).symlink_to(blob)

    return add


@pytest.mark.parametrize(("folder", "name"), [("tiny-v4", "tiny-v4"), ("tiny-v7-fla", "tiny-v7")])
def test_other_layouts_give_the_official_parameters(reference_dir, assert_loads_as, folder, name):
    assert_loads_as(reference_dir / "hf" / folder, name)


def test_older_fla_files_stack_the_shifts(reference_dir, assert_loads_as, tmp_path):
    tensors = safetensors.numpy.load_file(reference_dir / "hf/tiny-v7-fla/model.safetensors")
    for layer in range(12):
        stem = f"model.layers.{layer}.attn.x_"
        tensors[stem + "x"] = np.stack([tensors.pop(stem + kind).ravel() for kind in "rwkvag"])
    safetensors.numpy.save_file(tensors, tmp_path / "old.safetensors")
    assert_loads_as(tmp_path, "tiny-v7")


def test_shards(sharded, assert_loads_as):
    assert_loads_as(sharded, "tiny-v4")
    assert_loads_as(sharded / "model.safetensors.index.json", "tiny-v4")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model-2-of-2.safetensors", None, "lists model-2-of-2.safetensors, which is missing"),
        ("model-2-of-2.safetensors", "version https://git-lfs", "2-of-2.safetensors: .* LFS"),
        ("model.safetensors.index.json", "{}", "has no readable weight_map"),
        ("model.safetensors.index.json", None, "several checkpoints: model-1-of-2.* Add a /"),
        ("config.json", '{"layer_norm_epsilon": 1e-3}', "sets layer_norm_epsilon to 0.001"),
        ("config.json", "{", "config.json is damaged"),
    ],
)
def test_damaged_folders(sharded, name, content, message):
    (sharded / name).unlink()
    if content is not None:
        (sharded / name).write_text(content)
    with pytest.raises(ValueError, match=f"Cannot load .*sharded: .*{message}"):
        checkpoint.load(sharded)


def test_a_repository_loads_from_the_cache(cache, sharded, assert_loads_as):
    cache("someone/rwkv-4.1b", list(sharded.iterdir()))
    assert_loads_as("someone/rwkv-4.1b", "tiny-v4")


def test_one_file_of_a_repository(cache, reference_dir, assert_loads_as, tmp_path):
    cache("someone/many", [reference_dir / "checkpoints" / f"random-v{v}.pth" for v in (4, 7)])
    with pytest.raises(ValueError, match=r"several checkpoints: random-v4\.pth, random-v7\.pth"):
        checkpoint.load("someone/many")
    assert_loads_as("someone/many/random-v4.pth", "random-v4")
    (tmp_path / "someone").mkdir()
    assert_loads_as("hf://someone/many/random-v4.pth", "random-v4")


@pytest.mark.parametrize("source", ["someone/absent", "someone/absent/model.pth"])
def test_what_the_cache_lacks_is_reported(cache, source):
    with pytest.raises(OSError, match="someone/absent: there is no such local folder, and the Hug"):
        checkpoint.load(source)


@pytest.mark.parametrize("source", ["typo/model.pth", "runs/typo", "./typo/model", "typo"])
def test_a_mistyped_path_is_not_sent_to_the_hub(cache, tmp_path, source):
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match="there is no such file or folder"):
        checkpoint.load(source)
