"""Files that are damaged, of another kind, or made to run code or to cost time and memory."""

import collections
import math
import os
import pickle
import pickletools
import struct
import tracemalloc
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings, strategies as st

from checkpoint.helpers import Call, tensors_of, write
from jax_rwkv import checkpoint
from jax_rwkv.checkpoint import _limits, _pickle, _slots, _tensors
from jax_rwkv.models import Config

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def zip_pickle(data, path, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("model/data.pkl", data)
    return path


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


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.2.att.k_a", None, "lacks the tensor blocks.2.att.k_a"),
        ("blocks.1.att.v0", None, "lacks the tensor blocks.1.att.v0"),
        ("blocks.0.att.r_k", None, "lacks the tensor blocks.0.att.r_k"),
        ("blocks.1.att.w2", np.ones((64, 8)), r"w2 must have shape \(8, 64\).*got \(64, 8\)"),
        ("emb.weight", np.ones(64), "emb.weight must be a matrix"),
        ("emb.weight", np.ones((256, 65)), "65 wide, but .* 2 heads of 32"),
        ("blocks.0.att.x_q", np.ones(1), "x_q, which this RWKV-7 does not have"),
        ("ln_out.bias", np.ones(64, np.int8), "ln_out.bias must be one of .*; got I8"),
        ("ln_out.bias", np.full(64, np.nan), "ln_out.bias holds NaN"),
        ("ln_out.bias", np.full(64, 1e5), "ln_out.bias overflows float16"),
    ],
)
def test_wrong_tensors(edited, name, tensor, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(edited({name: tensor}), jnp.float16)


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


@pytest.mark.parametrize(
    ("names", "variant"),
    [
        (["ffn.s_emb.weight", "ffn.s_emb_x.weight", "ffn.s0", "ffn.s1"], r"RWKV-7a \(DeepEmbed\)"),
        (["ffn.s_emb.weight", "qkv.qq.weight"], "RWKV-7b"),
    ],
)
def test_later_variants_are_named(edited, names, variant):
    with pytest.raises(ValueError, match=f"it is an {variant} model; RWKV-4, 5.2, 6 and 7 are"):
        checkpoint.load(edited({f"blocks.0.{name}": np.ones(4) for name in names}))


def test_a_name_cannot_write_to_the_terminal(edited):
    with pytest.raises(ValueError, match=r"it holds \\x1b\[2Ja\\n, which"):
        checkpoint.load(edited({"\x1b[2Ja\n": np.ones(4)}))


def assert_refused_cheaply(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"Cannot load .*{path.name}: .*{message}"):
            checkpoint.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


DOUBLED = b")" + b"q\0h\0\x86" * 200  # A tuple with 2^200 leaves.


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"}" + b")" + b"\x85" * 100_000 + b"K\0s.", "is not a tensor"),
        (b"}" + DOUBLED + b"K\0s.", "is not a tensor"),
        (b"\x8f(" + DOUBLED + b"\x90.", "does not hold a dictionary"),
        (DOUBLED + DOUBLED + b"\x93.", r"names \?\.\?, which is refused"),
        (b"ccollections\nOrderedDict\n" + DOUBLED + b"R.", "calls what makes no tensor"),
        (b"}q\0X\5\0\0\0modelh\0s.", "entry 'model' is not a tensor"),
        (b"Nr\xff\xff\xff\x7f.", "does not hold a dictionary"),
        (b"\x8e" + struct.pack("<Q", 2**42) + b".", "pickle is damaged"),
        (b"N" * 2**23, "the size of data.pkl is past the limit of 2,097,152"),
        (pickle.dumps({"a" * 513: 1}), "the length of a tensor's name is past the limit of 512"),
        (pickle.dumps({"_strategy": "cuda fp16"}), "the rwkv package has converted it"),
    ],
    ids=range(11),
)
def test_pickles_made_to_cost(tmp_path, data, message):
    assert_refused_cheaply(zip_pickle(data, tmp_path / "a.pth", zipfile.ZIP_DEFLATED), message)


def test_a_pickle_of_too_many_opcodes(tmp_path):
    with pytest.raises(ValueError, match="past the limit of 400,000 opcodes"):
        checkpoint.load(zip_pickle(b"N" * 2**20, tmp_path / "a.pth", zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ((0, (2**20, 1_520_000), (1_520_000, 1)), "reaches element"),
        ((0, (2**20, 1_520_000), (0, 0)), "would take 6,375,342,080,000 bytes, past the limit"),
        ((0, (12,) * 2 + (1,) * 7, (1,) * 9), "axes is past the limit of 8"),
        ((0, (0, 2**62), (1, 1)), "is empty"),
    ],
)
def test_huge_tensors_in_a_tiny_file(torch_file, view, message):
    assert_refused_cheaply(torch_file({"emb.weight": view}, np.zeros(24, np.float32)), message)


@pytest.mark.parametrize(
    ("layers", "width", "message"),
    [
        (257, 1, "the number of its layers is past the limit of 256"),
        (20_000, 1, "the number of its tensors is past the limit of 16,384"),
        (100_000, 1, "the size of its header is past the limit"),
        (1, 65_537, "its width is past the limit of 65,536"),
    ],
)
def test_models_past_the_limits(tmp_path, layers, width, message):
    tensors = {f"blocks.{layer}.att.k_k": np.ones(1) for layer in range(layers)}
    write(tensors | {"emb.weight": np.ones((1, width))}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tmp_path / "a.safetensors")


def test_the_largest_release_is_well_within_the_limits():
    ranks = {"decay_rank": 192, "rate_rank": 192, "value_rank": 128, "gate_rank": 384}
    config = Config(version=7, vocab_size=65536, num_layers=61, width=4096, **ranks)
    slots = _slots.slots_of(checkpoint.abstract_model(config, {}))
    assert sum(math.prod(slot.shape) for slot in slots.values()) == 13_270_298_624
    data = _pickle.describe(
        {
            name: _tensors.LazyTensor(slot.shape, np.dtype("f2"), None)
            for name, slot in slots.items()
        }
    )
    assert len(_pickle.read(data)) < _limits.TENSORS / 4
    assert len(data) < _limits.TABLE_BYTES / 4
    assert len(list(pickletools.genops(data))) < _limits.OPCODES / 4


def repacked(source, path, compression, replace=lambda name, data: data):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, replace(name, old.read(name)))
    return path


def test_records_that_expand_hugely(torch_file, tmp_path):
    source = torch_file({"x": (0, (1,), (1,))}, np.zeros(2**22, np.float32))
    deflated = repacked(source, tmp_path / "a.pth", zipfile.ZIP_DEFLATED)
    assert_refused_cheaply(deflated, "its records would take 16,777,216 bytes")
    assert_refused_cheaply(repacked(source, tmp_path / "b.pth", zipfile.ZIP_BZIP2), "packed unlike")


def test_a_huge_zip_index(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        for number in range(100):
            archive.writestr(f"{number:050000}", "")
    assert_refused_cheaply(tmp_path / "a.pth", "the size of its index is past the limit")


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    tensors = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(4, np.float16)}
    return write(tensors, tmp_path_factory.mktemp("small") / "small.pth"), tensors


def tensors_or_refusal(path):
    """Any other exception fails the test."""
    try:
        return tensors_of(path)
    except _tensors.BadCheckpointError:
        return None


EDITS = st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), min_size=1, max_size=4)


def with_edits(data, edits):
    data = bytearray(data)
    for place, byte in edits:
        data[place % len(data)] = byte
    return bytes(data)


@pytest.mark.parametrize(
    ("compression", "bits"), [(zipfile.ZIP_STORED, 0x01), (zipfile.ZIP_DEFLATED, 0xFF)]
)
def test_any_damaged_byte_is_refused_or_harmless(small_file, tmp_path, compression, bits):
    source, tensors = small_file
    data = repacked(source, tmp_path / "a.pth", compression).read_bytes()
    refusals = 0
    for place in range(len(data)):
        (tmp_path / "a.pth").write_bytes(with_edits(data, [(place, data[place] ^ bits)]))
        if (found := tensors_or_refusal(tmp_path / "a.pth")) is None:
            refusals += 1
        else:
            jax.tree.map(np.testing.assert_array_equal, found, tensors)
    assert refusals > len(data) / 2


@SEEDED
@given(edits=EDITS)
def test_an_edited_pickle_is_refused_or_reads_within_its_storages(small_file, edits):
    def edit(name, data):
        return with_edits(data, edits) if name.endswith("data.pkl") else data

    source, _ = small_file
    found = tensors_or_refusal(repacked(source, source.with_name("b.pth"), 0, edit))
    assert all(x.nbytes <= 2 * _limits.SMALL_BYTES for x in (found or {}).values())


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9)
EXTRAS = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(SCALARS, inner)
        | st.dictionaries(st.text(max_size=3), inner).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


@settings(SEEDED, max_examples=100)
@given(extras=EXTRAS, protocol=st.integers(0, 5))
def test_what_a_trainer_keeps_beside_the_weights_is_passed_over(extras, protocol):
    assert _pickle.read(pickle.dumps({"optimizer": extras, "model": {}}, protocol)) == {}


@settings(SEEDED, max_examples=100)
@given(data=st.data(), shape=st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_any_view_reads_as_numpy_does(tmp_path_factory, data, shape):
    strides = data.draw(st.tuples(*[st.integers(0, 9)] * len(shape)))
    offset, storage = data.draw(st.integers(0, 9)), np.arange(40, dtype=np.float32)
    identity = _pickle._encode(("storage", b"ctorch\nFloatStorage\n", "0", "cpu", 40)) + b"Q"
    arguments = identity, offset, tuple(shape), strides
    view = _pickle._encode_call("torch._utils", "_rebuild_tensor_v2", *arguments)
    path = zip_pickle(b"}X\1\0\0\0x" + view + b"s.", tmp_path_factory.getbasetemp() / "view.pth")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model/data/0", storage.tobytes())
    places = offset + np.tensordot(strides, np.indices(shape), 1)
    if places.max() < len(storage):
        np.testing.assert_array_equal(tensors_of(path)["x"], storage[places])
    else:
        assert tensors_or_refusal(path) is None
