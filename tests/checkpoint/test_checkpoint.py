"""Loading and saving whole models, with files as PyTorch writes them."""

import errno
import math
import os
import subprocess
import sys
import time
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from checkpoint.helpers import Call, tensors_of
from jax_rwkv import checkpoint
from jax_rwkv.checkpoint import _replacing, _slots, _tensors
from jax_rwkv.models import RWKV, Config

SUFFIXES = [".pth", ".safetensors"]


def end_to_end(shapes):
    """Views that tile one storage, as DeepSpeed's flat buffer does, and that storage's size."""
    views, size = {}, 0
    for name, shape in shapes.items():
        views[name] = size, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        size += math.prod(shape)
    return views, size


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
    with pytest.raises(ValueError, match=r"must end in \.pth, \.safetensors or \.gguf"):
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
    shapes = {name: slot.shape for name, slot in _slots.slots_of(abstract).items()}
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


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_saved_without_checksums_loads(original, tmp_path, compression):
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "a.pth", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name), compression)
            copy.getinfo(name).CRC = 0
    jax.tree.map(
        np.testing.assert_array_equal, tensors_of(tmp_path / "a.pth"), tensors_of(original)
    )


def test_flat_vectors_are_accepted(edited):
    model = checkpoint.load(edited({"blocks.1.att.x_r": np.arange(64.0)}))
    np.testing.assert_array_equal(model.blocks[1].att.x_r[...], np.arange(64))


def test_a_save_clears_what_a_killed_one_left_but_not_a_running_one(original, tmp_path):
    path, model = tmp_path / "model.pth", checkpoint.load(original)
    with _replacing.scratch_file(path) as scratch:
        left = scratch
    left.write_text("as if its process had been killed")
    old, recent = (tmp_path / f".{digit * 16}.partial" for digit in "01")
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    with _replacing.scratch_file(path) as running:
        checkpoint.save(model, path)
        assert set(tmp_path.iterdir()) == {path, running, recent}


def test_save_stores_another_dtype_if_it_fits(original, tmp_path):
    model = checkpoint.load(original, jnp.float32)
    checkpoint.save(model, tmp_path / "half.PTH", dtype=jnp.float16)
    assert {x.dtype.name for x in tensors_of(tmp_path / "half.PTH").values()} == {"float16"}
    model.ln_out.bias[...] += 1e5
    with pytest.raises(ValueError, match=r"save to .*half\.PTH: ln_out\.bias overflows float16"):
        checkpoint.save(model, tmp_path / "half.PTH", dtype=jnp.float16)


def test_the_safetensors_library_reads_what_is_saved(original, tmp_path):
    checkpoint.convert(original, tmp_path / "copy.safetensors")
    saved = safetensors.numpy.load_file(tmp_path / "copy.safetensors")
    jax.tree.map(np.testing.assert_array_equal, saved, tensors_of(original))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_threads_never_share_the_archive(original, tmp_path, monkeypatch, compression):
    """Python 3.12's zipfile seeks from wherever another stream has left the file."""
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(tmp_path / "a.pth", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name), compression)
    expected, streams, open_record = checkpoint.load(original), [], zipfile.ZipFile.open

    def open_alone(archive, record):
        assert all(stream.closed for stream in streams)
        streams.append(stream := open_record(archive, record))
        time.sleep(0.001)
        return stream

    monkeypatch.setattr(zipfile.ZipFile, "open", open_alone)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    jax.tree.map(np.testing.assert_array_equal, checkpoint.load(tmp_path / "a.pth"), expected)
