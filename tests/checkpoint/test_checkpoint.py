"""Loading and saving: files written by PyTorch, damaged files and files that try to run code."""

import collections
import errno
import math
import os
import pickle
import subprocess
import sys
import types
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from jax_rwkv import checkpoint
from jax_rwkv.checkpoint import _files, _official, _tensors
from jax_rwkv.models import RWKV, Config

SUFFIXES = [".pth", ".safetensors"]


def tensors_of(path):
    with _files.read(path) as tensors:
        return {name: tensor.read() for name, tensor in tensors.items()}


@pytest.fixture
def original(reference_dir):
    return reference_dir / "checkpoints" / "random-v7.pth"


@pytest.fixture
def edited(original, tmp_path):
    """Saves the reference checkpoint with tensors replaced, added or (None) removed."""

    def save(changes):
        tensors = {k: v for k, v in (tensors_of(original) | changes).items() if v is not None}
        safetensors.numpy.save_file(tensors, tmp_path / "edited.safetensors")
        return tmp_path / "edited.safetensors"

    return save


@pytest.fixture
def torch_file(tmp_path, monkeypatch):
    """Writes {name: (offset, shape, strides)} as views of one storage, the way PyTorch does."""

    def rebuild():
        pytest.fail("the loader imported and called a name from the file")

    rebuild.__module__, rebuild.__qualname__ = "torch._utils", "_rebuild_tensor_v2"
    storage_type = type("FloatStorage", (), {"__module__": "torch"})
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(FloatStorage=storage_type))
    utils = types.SimpleNamespace(_rebuild_tensor_v2=rebuild)
    monkeypatch.setitem(sys.modules, "torch._utils", utils)

    def write(views, storage, wrap=lambda weights: weights):
        class Pickler(pickle.Pickler):
            def persistent_id(self, value):
                return ("storage", storage_type, "0", "cuda:0", 24) if value is storage else None

        hooks = collections.OrderedDict()
        content = {k: Call(rebuild, storage, *view, False, hooks) for k, view in views.items()}
        with zipfile.ZipFile(tmp_path / "views.pth", "w") as archive:
            with archive.open("model/data.pkl", "w") as file:
                Pickler(file, protocol=2).dump(wrap(content))
            archive.writestr("model/data/0", storage.tobytes())
        return tmp_path / "views.pth"

    return write


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def end_to_end(shapes):
    """Views that tile one storage, as DeepSpeed's flat buffer does, and that storage's size."""
    views, size = {}, 0
    for name, shape in shapes.items():
        views[name] = size, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        size += math.prod(shape)
    return views, size


def zip_pickle(data, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", data)
    return path


def test_sizes_are_inferred_and_the_default_is_bfloat16(original):
    model = checkpoint.load(str(original))
    ranks = {"decay_rank": 8, "rate_rank": 6, "value_rank": 4, "gate_rank": 16}
    sizes = {"vocab_size": 256, "num_layers": 3, "width": 64, "head_size": 32, "ffn_width": 96}
    assert model.config == Config(version=7, **sizes, **ranks)
    assert {p.dtype.name for p in jax.tree.leaves(model)} == {"bfloat16"}


def test_float32_and_bfloat16_files_agree(reference_dir):
    first, second = (
        checkpoint.load(reference_dir / "checkpoints" / name, jnp.float32)
        for name in ("tiny-v7.pth", "tiny-v7-bf16.pth")
    )
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("model_name", "dtype"),
    [
        ("random-v4", jnp.float16),
        ("tiny-v5.2", jnp.float32),
        ("tiny-v6", jnp.bfloat16),
        ("random-v7", jnp.bfloat16),
    ],
)
def test_saving_gives_back_the_official_tensors(reference_dir, tmp_path, suffix, model_name, dtype):
    original = reference_dir / "checkpoints" / f"{model_name}.pth"
    path, model = tmp_path / f"copy{suffix}", checkpoint.load(original, dtype)
    checkpoint.save(model, path)
    expected, saved = tensors_of(original), tensors_of(path)
    assert saved.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(saved[name], tensor.astype(dtype), name, strict=True)
    jax.tree.map(np.testing.assert_array_equal, checkpoint.load(path, dtype), model)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_save_keeps_the_old_file(original, tmp_path, monkeypatch, suffix):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / f"model{suffix}"
    path.write_text("precious")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        checkpoint.save(checkpoint.load(original), path)
    assert path.read_text() == "precious"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_saving_follows_a_link_and_keeps_permissions(original, tmp_path, suffix):
    target, link = tmp_path / "target", tmp_path / f"link{suffix}"
    target.touch()
    target.chmod(0o640)
    link.symlink_to(target)
    checkpoint.save(checkpoint.load(original), link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert checkpoint.load(target).config.num_layers == 3


def test_bad_paths(original, tmp_path):
    model = checkpoint.load(original)
    with pytest.raises(ValueError, match=r"must end in \.pth or \.safetensors"):
        checkpoint.save(model, tmp_path / "model.bin")
    with pytest.raises(FileNotFoundError, match="absent: No such file"):
        checkpoint.save(model, tmp_path / "absent" / "model.pth")
    with pytest.raises(FileNotFoundError, match="there is no such file"):
        checkpoint.load(tmp_path / "absent.pth")
    with pytest.raises(ValueError, match=r"it holds no \.pth or \.safetensors file"):
        checkpoint.load(tmp_path)


def test_views_of_a_shared_storage(torch_file):
    storage = np.arange(24, dtype=np.float32)
    views = {
        "sliced": (7, (3, 2), (6, 2)),
        "flipped": (0, (6, 4), (1, 6)),
        "wide": (23, (2,), (0,)),
    }
    tensors = tensors_of(torch_file(views, storage))
    np.testing.assert_array_equal(tensors["sliced"], storage.reshape(4, 6)[1:, 1:5:2])
    np.testing.assert_array_equal(tensors["flipped"], storage.reshape(4, 6).T)
    np.testing.assert_array_equal(tensors["wide"], [23, 23])


@pytest.mark.parametrize(
    ("key", "prefix"),
    [("state_dict", "_forward_module."), ("module", "module."), ("model", "model._orig_mod.")],
)
def test_files_as_trainers_save_them(original, torch_file, tmp_path, key, prefix):
    tensors = tensors_of(original)
    views, _ = end_to_end({prefix + name: tensor.shape for name, tensor in tensors.items()})
    storage = np.concatenate([np.float32(tensor).ravel() for tensor in tensors.values()])
    extras = {"epoch": 3, "hyper_parameters": {"rate": 0.1}, "callbacks": [None]}
    loaded = checkpoint.load(torch_file(views, storage, lambda weights: {**extras, key: weights}))
    jax.tree.map(np.testing.assert_array_equal, loaded, checkpoint.load(original))

    extras["callbacks"] = [Call(os.mkdir, str(tmp_path / "witness"))]
    with pytest.raises(ValueError, match=r"names \w+\.mkdir, which is refused"):
        checkpoint.load(torch_file(views, storage, lambda weights: {**extras, key: weights}))
    assert not (tmp_path / "witness").exists()


PEAK_MEMORY = r"""
import re, sys, jax
from jax_rwkv import checkpoint

def resident(field):
    return 1024 * int(re.search(field + r":\s+(\d+)", open("/proc/self/status").read())[1])

checkpoint.load(sys.argv[1])  # What JAX and Flax need once is no part of a model.
before = resident("VmRSS")
size = sum(x.nbytes for x in jax.tree.leaves(checkpoint.load(sys.argv[2])))
print((resident("VmHWM") - before) / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_model(original, torch_file, tmp_path):
    """The hardest case: files twice the model's size, mostly two tensors, in one storage."""
    config = Config(version=7, vocab_size=65536, num_layers=2, width=512)
    abstract = nnx.eval_shape(lambda: RWKV(config, rngs=nnx.Rngs(0)))
    shapes = {name: tensor.shape for name, tensor in _official.export(abstract).items()}
    views, size = end_to_end(shapes)
    paths = torch_file(views, np.ones(size, np.float32)), tmp_path / "large.safetensors"
    safetensors.numpy.save_file({k: np.ones(v, np.float32) for k, v in shapes.items()}, paths[1])
    for path in paths:
        result = subprocess.run(
            [sys.executable, "-c", PEAK_MEMORY, original, path],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
        )
        path.unlink()
        assert result.returncode == 0, result.stderr
        assert 0.9 < float(result.stdout) < 1.5


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_matrices_are_read_in_bands(original, tmp_path, monkeypatch, suffix):
    whole = checkpoint.load(original)
    checkpoint.save(whole, tmp_path / f"copy{suffix}")
    monkeypatch.setattr(_tensors, "BAND_ELEMENTS", 70 * 64)
    jax.tree.map(np.testing.assert_array_equal, checkpoint.load(tmp_path), whole)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ((1, (24,), (1,)), "x reaches element 24 of a storage of 24"),
        ((0, (2, 2), (2**62, 2**62)), "x reaches element"),
        ((-1, (2,), (1,)), "not a whole number"),
        ((0, (2,), (-1,)), "not a whole number"),
        ((0, (2, 2), (1,)), "malformed tensor"),
    ],
)
def test_views_stay_inside_their_storage(torch_file, view, message):
    with pytest.raises(ValueError, match=message):
        tensors_of(torch_file({"x": view}, np.zeros(24, np.float32)))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_code_in_a_pickle_is_refused_not_run(tmp_path, protocol):
    witness = tmp_path / "witness"
    data = pickle.dumps({"emb.weight": Call(os.mkdir, str(witness))}, protocol)
    with pytest.raises(ValueError, match=r"names \w+\.mkdir, which is refused"):
        checkpoint.load(zip_pickle(data, tmp_path / "model.pth"))
    assert not witness.exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ctorch\nload\n.", "names torch.load, which is refused"),
        (b"ccollections\nOrderedDict.fromkeys\n.", "OrderedDict.fromkeys, which is refused"),
        (pickle.dumps([1]), "does not hold a dictionary"),
        (pickle.dumps({"epoch": 3}), "entry 'epoch' is not a tensor"),
        (pickle.dumps({"epoch": 3})[:-4], "pickle is damaged"),
    ],
)
def test_other_pickles(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(zip_pickle(data, tmp_path / "model.pth"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (pickle.dumps(1, protocol=2), "bare pickle"),
        (b"Entry not found", "neither .pth nor .safetensors; it starts with b'Entry not found'"),
    ],
)
def test_files_that_are_not_checkpoints(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot load .*model.pth: .*{message}"):
        checkpoint.load(tmp_path / "model.pth")


@pytest.mark.parametrize("length", [100, 200_000, -1])
def test_truncated_files(original, edited, tmp_path, length):
    for whole in (original, edited({})):
        (tmp_path / "cut").write_bytes(whole.read_bytes()[:length])
        with pytest.raises(ValueError, match="truncated"):
            checkpoint.load(tmp_path / "cut")


def test_a_flipped_bit_is_noticed(original, tmp_path):
    data = bytearray(original.read_bytes())
    data[data.index(tensors_of(original)["head.weight"].tobytes())] ^= 1
    (tmp_path / "model.pth").write_bytes(data)
    with pytest.raises(ValueError, match=r"damaged \(Bad CRC"):
        checkpoint.load(tmp_path / "model.pth")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_saved_without_checksums_loads(original, tmp_path, compression):
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "a.pth", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name), compression)
            copy.getinfo(name).CRC = 0
    jax.tree.map(
        np.testing.assert_array_equal, tensors_of(tmp_path / "a.pth"), tensors_of(original)
    )


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.2.att.k_a", None, "lacks the tensor blocks.2.att.k_a"),
        ("blocks.1.att.v0", None, "lacks the tensor blocks.1.att.v0"),
        ("blocks.0.att.r_k", None, "lacks the tensor blocks.0.att.r_k"),
        ("blocks.1.att.w2", np.ones((64, 8)), r"w2 must have shape \(8, 64\).*got \(64, 8\)"),
        ("emb.weight", np.ones(64), "emb.weight must be a matrix"),
        ("emb.weight", np.ones((256, 65)), "65 wide, but .* 2 heads of 32"),
        ("blocks.0.att.time_state", np.ones(1), "time_state, which RWKV-7 does not have"),
        ("ln_out.bias", np.ones(64, np.int8), "ln_out.bias must be one of .*; got I8"),
        ("ln_out.bias", np.full(64, np.nan), "ln_out.bias holds NaN"),
        ("ln_out.bias", np.full(64, 1e5), "ln_out.bias overflows float16"),
    ],
)
def test_wrong_tensors(edited, name, tensor, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(edited({name: tensor}), jnp.float16)


def test_flat_vectors_are_accepted(edited):
    model = checkpoint.load(edited({"blocks.1.att.x_r": np.arange(64.0)}))
    np.testing.assert_array_equal(model.blocks[1].att.x_r[...], np.arange(64))


@pytest.mark.parametrize("minor", [0, 1])
def test_early_rwkv5_is_named(reference_dir, tmp_path, minor):
    tensors = tensors_of(reference_dir / "checkpoints" / "tiny-v5.2.pth")
    tensors = {k: v for k, v in tensors.items() if minor or "gate" not in k}
    tensors["blocks.0.att.time_decay"] = np.zeros(8)
    safetensors.numpy.save_file(tensors, tmp_path / "old.safetensors")
    with pytest.raises(ValueError, match=f"it is an RWKV-5.{minor} model; RWKV-4, 5.2, 6 and 7"):
        checkpoint.load(tmp_path / "old.safetensors")


def test_another_kind_of_model_is_named(tmp_path):
    safetensors.numpy.save_file({"wte.weight": np.zeros(2)}, tmp_path / "gpt.safetensors")
    with pytest.raises(ValueError, match=r"not those of RWKV-4, .* it holds wte\.weight"):
        checkpoint.load(tmp_path / "gpt.safetensors")
