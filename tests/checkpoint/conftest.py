import collections
import pickle
import sys
import types
import zipfile

import pytest
import safetensors.numpy

from checkpoint.helpers import Call, tensors_of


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

    def write_views(views, storage, wrap=lambda weights: weights):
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

    return write_views
