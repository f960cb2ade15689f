"""Loading from folders, shards, other projects' layouts and the Hugging Face cache."""

import functools
import hashlib
import http.server
import json
import os
import shutil
import socket
import threading

import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from checkpoint.helpers import tensors_of, write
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


def test_a_folders_model_goes_before_its_st_and_state_files(original, assert_loads_as, tmp_path):
    shutil.copyfile(original, tmp_path / "a.pth")
    (tmp_path / "a.st").touch(), (tmp_path / "a.state").touch()
    assert_loads_as(tmp_path, "random-v7")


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
        ("model.safetensors.index.json", '{"weight_map": {}}', "or an empty one"),
        ("model.safetensors.index.json", '{"weight_map": {"a": []}}', "no readable weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "which is missing"),
        pytest.param("model.safetensors.index.json", "[" * 10**5, "json is damaged", id="nested"),
        pytest.param("config.json", "[" * 10**5, "config.json is damaged", id="nested settings"),
        pytest.param("config.json", " " * 2**23, "config.json is past the limit", id="large"),
        ("config.json", "{", "config.json is damaged"),
        ("config.json", "[]", "not a JSON object"),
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


class Hub(http.server.BaseHTTPRequestHandler):
    """One repository with two commits. Someone pushes the second after the first download."""

    def do_HEAD(self):
        parts = self.path.partition("?")[0].split("/")
        revision = parts[6 if parts[1] == "api" else 4]
        commit = {"main": self.server.main, "v1": OLD}.get(revision, revision)
        folder = self.server.commits / commit
        if not folder.is_dir():
            self.send_response(404)
            self.send_header("X-Error-Code", "RevisionNotFound")
            return self.end_headers()
        if parts[1] == "api":
            listing = [
                {"type": "file", "path": name, "size": 1, "oid": ""} for name in os.listdir(folder)
            ]
            body = json.dumps(listing).encode()
        else:
            body = (folder / parts[5]).read_bytes()
            self.server.main = NEW
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def hub(cache, original, tmp_path, monkeypatch):
    """Serves two shards, whose MARKED tensors are all 1 in one commit and 2 in the next."""
    tensors = tensors_of(original)
    for commit in (OLD, NEW):
        marked = {name: np.full_like(tensors[name], int(commit[0])) for name in MARKED}
        weight_map = {name: "ab"[name == "head.weight"] for name in tensors}
        for shard in "ab":
            part = {n: x for n, x in (tensors | marked).items() if weight_map[n] == shard}
            write(part, tmp_path / commit / shard)
        index = tmp_path / commit / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": weight_map}))
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.main = tmp_path, OLD
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        api = huggingface_hub.HfApi(endpoint=address, token=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        connect = socket.create_connection

        def connect_here(target, *arguments, **options):
            assert target == server.server_address
            return connect(target, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect_here)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


MARKED = "ln_out.bias", "head.weight"


def test_all_files_come_from_one_revision(hub, monkeypatch):
    def marks(**options):
        model = checkpoint.load("someone/model", **options)
        return float(model.ln_out.bias[0]), float(model.head.kernel[0, 0])

    assert marks() == (1, 1)
    assert marks() == (2, 2)
    assert marks(revision="v1") == marks(revision=OLD) == (1, 1)
    with pytest.raises(OSError, match="did not provide it at the revision v3"):
        marks(revision="v3")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert marks() == (2, 2)
    assert marks(revision="v1") == (1, 1)


def test_a_local_file_has_no_revision(original):
    with pytest.raises(ValueError, match="it is local, and only the Hub has revisions"):
        checkpoint.load(original, revision="main")
