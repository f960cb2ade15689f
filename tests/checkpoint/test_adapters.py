"""State and LoRA files: other people's, and ours."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx

from checkpoint.helpers import tensors_of, write
from jax_rwkv import checkpoint, dequantize, quantize, training

pytestmark = pytest.mark.usefixtures("quick_compilation")

RANK, ALPHA = 4, 12
TOKENS = np.arange(5, 250, 35)[None]
logits_of = jax.jit(lambda model: model(TOKENS)[0])


def load(source, **options):
    return checkpoint.load(source, jnp.float32, implementation="reference", **options)


@pytest.fixture
def base(original):
    return {name: np.float64(x) for name, x in tensors_of(original).items()}


def random_lora(base, seed=0, size=0.1):
    rng, factors = np.random.default_rng(seed), {}
    for name, x in base.items():
        if match := re.fullmatch(r"(.*\.(receptance|key|value|output))\.weight", name):
            factors[f"{match[1]}.lora_A"] = np.float32(rng.normal(0, size, (RANK, x.shape[1])))
            factors[f"{match[1]}.lora_B"] = np.float32(rng.normal(0, size, (x.shape[0], RANK)))
    return factors


def merged(base, lora, scale=ALPHA / RANK):
    result = dict(base)
    for layer in (name.removesuffix(".lora_A") for name in lora if name.endswith(".lora_A")):
        term = np.float64(lora[f"{layer}.lora_B"]) @ lora[f"{layer}.lora_A"]
        result[f"{layer}.weight"] = base[f"{layer}.weight"] + scale * term
    return result


def random_states(shape=(2, 32, 32), layers=3):
    rng = np.random.default_rng(1)
    return {f"blocks.{n}.att.time_state": rng.random(shape, np.float32) for n in range(layers)}


@pytest.fixture
def assert_is(tmp_path):
    def check(model, tensors):
        expected = load(write(tensors, tmp_path / "expected" / "model.pth"))
        np.testing.assert_allclose(logits_of(model), logits_of(expected), atol=2e-4)

    return check


def peft_folder(folder, lora, prefix="base_model.model.", **settings):
    write({f"{prefix}{n}.weight": x for n, x in lora.items()}, folder / "adapter_model.safetensors")
    plain = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "init_lora_weights": True}
    (folder / "adapter_config.json").write_text(json.dumps(plain | settings))
    return folder


def test_rwkv_pefts_file_needs_alpha_and_replaces_other_tensors(
    original, base, assert_is, tmp_path
):
    lora, trained = random_lora(base), {"blocks.1.ln1.weight": base["blocks.1.ln1.weight"] + 1}
    path = write(lora | trained, tmp_path / "rwkv-0.pth")
    with pytest.raises(ValueError, match=r"rwkv-0\.pth: it does not record .* --lora-alpha"):
        load(original, adapter=path)
    model = load(original, adapter=path, lora_alpha=ALPHA)
    assert_is(model, merged(base, lora) | trained)
    checkpoint.save_adapter(model, tmp_path / "again.pth")
    assert tensors_of(tmp_path / "again.pth").keys() == {*lora, *trained}


def spellings(folder, lora):
    yield peft_folder(folder / "peft", lora), None
    yield folder / "peft" / "adapter_model.safetensors", None
    yield peft_folder(folder / "hub", lora, "base_model.model.rwkv7."), None
    yield peft_folder(folder / "stabilised", lora, use_rslora=True, lora_alpha=ALPHA / 2), None
    yield write({f"{n}.default.weight": x for n, x in lora.items()}, folder / "a.pth"), ALPHA
    fla = {re.sub(r"att\.(.)\w+", r"attn.\1_proj", n): x for n, x in lora.items()}
    fla = {name.replace("blocks", "layers"): x for name, x in fla.items()}
    yield peft_folder(folder / "fla", fla, "base_model.model.model."), None
    web = {
        n[:-2] + (".0" if n[-1] == "A" else ".1"): x.T if n[-1] == "A" else x
        for n, x in lora.items()
    }
    yield write(web, folder / "a.st"), ALPHA


def test_every_spelling_of_a_lora_merges_alike(original, base, tmp_path):
    lora = random_lora(base)
    expected = merged(base, lora)
    for adapter, alpha in spellings(tmp_path, lora):
        checkpoint.convert(original, tmp_path / "out.pth", adapter=adapter, lora_alpha=alpha)
        for name, tensor in tensors_of(tmp_path / "out.pth").items():
            np.testing.assert_allclose(np.float64(tensor), expected[name], atol=1e-6)


def test_adapters_add_up_on_an_8_bit_model(original, base, assert_is, tmp_path):
    first, second, states = random_lora(base), random_lora(base, seed=1), random_states()
    adapters = [
        peft_folder(tmp_path / "first", first),
        write(states, tmp_path / "state.pth"),
        peft_folder(tmp_path / "second", second, lora_alpha=2),
    ]
    model = load(original, quantize=True, adapter=adapters)
    for name, x in base.items():
        if x.ndim == 2 and name.endswith(".weight") and name != "emb.weight":
            base[name] = np.float64(dequantize(quantize(np.float32(x.T)))).T
    assert_is(model, merged(merged(base, first), second, 2 / RANK) | states)


@pytest.mark.parametrize(
    ("name", "shape", "layers"),
    [("tiny-v5.2", (8, 8, 8), 12), ("tiny-v6", (16, 8, 8), 12), ("random-v7", (2, 32, 32), 3)],
)
def test_a_state_lights_the_right_key_and_value(reference_dir, tmp_path, name, shape, layers):
    source, (head, key, value) = reference_dir / "checkpoints" / f"{name}.pth", (1, 3, 5)
    states = {name: np.zeros(shape, np.float16) for name in random_states(shape, layers)}
    states["blocks.2.att.time_state"][head, value, key] = 1
    for model in (
        load(source, adapter=write(states, tmp_path / "state.pth")),
        load(source, adapter=write({n: x.mT for n, x in states.items()}, tmp_path / "ai00.state")),
        load(write(tensors_of(source) | states, tmp_path / "whole.pth")),
    ):
        lit = np.argwhere([block.wkv[0] for block in model.initial_state(1)])
        assert lit.tolist() == [[2, head, key, value]]


@pytest.fixture
def tuned(original, base, tmp_path):
    model = load(original, adapter=peft_folder(tmp_path / "peft", random_lora(base)))
    state, rng = nnx.state(model, training.add_tuned_state(model)), np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda x: jnp.float32(rng.normal(0, 1, x.shape)), state))
    return model


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_saved_adapter_has_rwkv_pefts_names(original, base, tuned, assert_is, tmp_path, suffix):
    path = tmp_path / f"adapter{suffix}"
    checkpoint.save_adapter(tuned, path)
    saved = tensors_of(path)
    assert saved.keys() == {*random_lora(base), *random_states()}
    assert_is(tuned, merged(base, saved) | {name: saved[name] for name in random_states()})
    jax.tree.map(np.testing.assert_array_equal, load(original, adapter=path), tuned)
    with pytest.warns(UserWarning, match="was trained with alpha 12, not 6"):
        assert load(original, adapter=path, lora_alpha=6).blocks[0].att.key.scale == 1.5
    if suffix == ".safetensors":
        assert float(safetensors.safe_open(path, "numpy").metadata()["lora_alpha"]) == ALPHA


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_adapters_of_format_1_open(original, suffix):
    """Rank 1 and alpha 3 on one layer; the factors count up from 0 in steps of 1/64."""
    path = Path(__file__).with_name("data") / f"adapter-format-1{suffix}"
    change = load(original, adapter=path).blocks[1].att.key.dense()
    change -= load(original).blocks[1].att.key.kernel[...]
    np.testing.assert_allclose(change, 3 * np.outer(range(64), range(64)) / 64**2, atol=1e-6)


def test_a_later_format_is_refused(original, base, tmp_path):
    safetensors.numpy.save_file(random_lora(base), tmp_path / "a.st", {"jax_rwkv_format": "2"})
    with pytest.raises(ValueError, match="format version is 2, and this release reads 1"):
        load(original, adapter=tmp_path / "a.st")


def test_a_saved_state_comes_with_a_warning(tuned, tmp_path):
    with pytest.warns(UserWarning, match="other runtimes ignore.*save_adapter.*--adapter-out"):
        checkpoint.save(tuned, tmp_path / "model.pth")
    with pytest.warns(UserWarning, match=r"lacks the tuned state, which llama\.cpp cannot hold"):
        checkpoint.save(tuned, tmp_path / "model.gguf")


def test_a_tiny_lora_term_survives_saving_and_bfloat16(original, base, tmp_path):
    lora, name = random_lora(base, size=0.004), "blocks.1.ffn.key.weight"
    model = checkpoint.load(original, adapter=peft_folder(tmp_path / "peft", lora))
    term = merged(base, lora)[name] - base[name]
    assert 5e-4 < np.linalg.norm(term) / np.linalg.norm(base[name]) < 2e-3

    def share_kept(tensors):
        """Of the term, over all matrices."""
        names, exact = [n for n in base if f"{n[:-7]}.lora_A" in lora], merged(base, lora)
        terms = np.concatenate([(exact[n] - base[n]).ravel() for n in names])
        kept = np.concatenate([(np.float64(tensors[n]) - base[n]).ravel() for n in names])
        return kept @ terms / (terms @ terms)

    checkpoint.save(model, tmp_path / "merged.pth")
    saved = tensors_of(tmp_path / "merged.pth")
    assert np.linalg.norm(saved[name] - base[name] - term) < 1e-3 * np.linalg.norm(term)
    assert share_kept({n: x.astype(jnp.bfloat16) for n, x in saved.items()}) < 0.8

    checkpoint.save(model, tmp_path / "a.pth", dtype=jnp.bfloat16)
    checkpoint.convert(tmp_path / "merged.pth", tmp_path / "b.pth", jnp.float16)
    checkpoint.save(checkpoint.load(tmp_path / "merged.pth"), tmp_path / "c.pth")
    for narrow in map(tensors_of, (tmp_path / f"{stem}.pth" for stem in "abc")):
        assert narrow[name].itemsize == 2
        assert share_kept(narrow) == pytest.approx(1, abs=0.05)


KEY = "blocks.0.att.key"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{KEY}.disha": (4, 64)}, "its method is DiSHA"),
        ({f"{KEY}.init_lora_A": (4, 64)}, "its method is PiSSA"),
        ({f"{KEY}.lora_magnitude_vector": (64,)}, "its method is DoRA"),
        ({f"{KEY}.lora_A": (4, 64)}, f"it lacks the tensor {KEY}.lora_B"),
        ({f"{KEY}.lora_A": (4, 32), f"{KEY}.lora_B": (64, 4)}, r"must have shapes \(rank, 64\)"),
        ({"emb.lora_A": (4, 64), "emb.lora_B": (256, 4)}, "emb, which is no linear layer"),
        ({"blocks.0.att.time_state": (2, 32, 32)}, "it lacks the tensor blocks.1.att.time_state"),
        (dict.fromkeys(random_states(), (1, 64, 64)), r"must have shape \(2, 32, 32\)"),
        (dict.fromkeys(random_states(layers=4), (2, 32, 32)), "it holds blocks.3.att.time_state"),
        ({"ln_out.bias": (64,)}, "neither a state nor LoRA's factors"),
    ],
)
def test_adapters_that_do_not_fit(original, tmp_path, tensors, message):
    path = write({name: np.ones(shape) for name, shape in tensors.items()}, tmp_path / "bad.pth")
    with pytest.raises(ValueError, match=rf"Cannot load \S*bad\.pth: .*{message}"):
        load(original, adapter=path, lora_alpha=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "its method is PiSSA"),
        ({"init_lora_weights": "olora"}, "its method is olora"),
        ({"peft_type": "BONE"}, "its method is DiSHA"),
        ({"alpha_pattern": {"key": 2}}, "has an alpha_pattern"),
        ({"lora_alpha": "many"}, "lora_alpha must be positive; got many"),
    ],
)
def test_peft_settings_that_are_refused(original, base, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load(original, adapter=peft_folder(tmp_path, random_lora(base), **settings))


def test_other_mistakes(original, base, tmp_path):
    lora = write(random_lora(base), tmp_path / "rwkv-0.pth")
    state = write(random_states(), tmp_path / "state.pth")
    broken = write({n: x * np.nan for n, x in random_states().items()}, tmp_path / "nan.pth")
    (tmp_path / "init_pissa.pth").touch()
    for source, options, message in [
        (original, {"adapter": lora}, "PiSSA, to judge by the init_pissa.pth beside it"),
        (original, {"adapter": original}, "it is a whole model"),
        (original, {"adapter": [state, state]}, "as another adapter does"),
        (original, {"adapter": broken}, "nan.pth: .* holds NaN"),
        (original, {"lora_alpha": 8}, "no adapter to apply it to"),
        (original, {"adapter": lora, "lora_alpha": 0}, "lora_alpha must be positive"),
        (state, {}, "it is an adapter, not a model"),
        (lora, {}, "it is an adapter, not a model"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(source, **options)
    with pytest.raises(ValueError, match="neither LoRA nor a tuned state"):
        checkpoint.save_adapter(load(original), tmp_path / "empty.pth")
