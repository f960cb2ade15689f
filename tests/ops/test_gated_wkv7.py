"""RWKV-7's gates and WKV-7 as one kernel."""

import dataclasses

import jax
import numpy as np
import oracles
import pytest
import rwkv7_block_oracles
from rwkv7_block_cases import gates

from jax_rwkv.ops import rwkv7_block as fused

from . import harness, test_rwkv7_block as block

pytestmark = harness.implementations("cuda")


def _function(state, implementation, reset=None, **given):
    operands = fused.GateOperands(**dict.fromkeys(("v_first", "blend", "mask")) | given)
    assert fused.fuses_gates(operands.r, implementation)
    return fused.gated_wkv7(operands, state, reset, implementation=implementation)


def _oracle(state, reset=None, **given):
    mask, first = given.get("mask"), "v_first" if "v_first" in given else "v"

    def real(x):
        return x if mask is None or x.ndim < 4 else np.where(mask[..., None, None], x, 0)

    (*inputs, bonus_v, score), pull_gates = rwkv7_block_oracles.gates(
        **{name: real(x) for name, x in given.items()}
    )
    (y, final), pull_wkv = oracles.wkv7(*inputs, state, mask, reset)

    def pull_back(dy, d_bonus_v, d_score, d_first, d_final):
        *d_inputs, d_state = pull_wkv(dy, d_final).values()
        gradients = pull_gates(*d_inputs, real(d_bonus_v), d_score)
        return gradients | {first: gradients[first] + d_first, "state": d_state}

    return (y, bonus_v, score, given[first], final), pull_back


def _draw(rng, sizes):
    batch, _, heads, size = (sizes[axis] for axis in "BTHN")
    drawn = gates.draw(rng, sizes)
    return drawn | {
        "state": rng.normal(size=(batch, heads, size, size)),
        "reset": drawn["mask"] & (rng.uniform(size=drawn["mask"].shape) < 0.03),
    }


op = dataclasses.replace(
    gates,
    name="gated_wkv7",
    function=_function,
    oracle=_oracle,
    draw=_draw,
    inputs=gates.inputs | {"state": "BHNN", "reset": "BT"},
    outputs={"y": "BTHN", "bonus_v": "BTHN", "score": "BTH", "v_first": "BTHN", "state": "BHNN"},
    sizes={"B": 2, "T": 270, "H": 1, "N": 64},
    wide_outputs=("score", "state"),
    optional=(*gates.optional, "reset"),
    targets=("jax_rwkv_gated_wkv7_forward", "jax_rwkv_gated_wkv7_backward"),
)


def weaken_decay(arguments):
    arguments["w0"] -= 7
    arguments["reset"][:] = False


@pytest.mark.sanitize
@pytest.mark.parametrize("without", [(), op.optional], ids=["later block", "first block"])
def test_outputs_and_gradients(implementation, without):
    sizes = {"T": 70, "H": 2} if without else {}
    harness.check(op, implementation, op.make("bfloat16", wide=True, without=without, **sizes))


@pytest.mark.sanitize
def test_time_is_split_between_few_heads(implementation):
    harness.check(op, implementation, op.make("bfloat16", edit=weaken_decay, B=1, T=1281))


@pytest.mark.parametrize("shared_kib", [99, 163])
def test_cards_with_less_shared_memory(implementation, shared_kib, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("only the emulator can pose as another card")
    monkeypatch.setenv("EMULATOR_SHARED_KIB", str(shared_kib))
    harness.check(op, implementation, op.make("bfloat16", wide=True))


def test_padding_may_hold_anything_and_a_key_may_be_zero(implementation):
    arguments = op.make("bfloat16", wide=True)
    arguments["k"][0, 3], arguments["mask"][0, 3] = 0, True
    for name in ("r", "k", "v", "decay", "rate", "blend"):
        arguments[name][~arguments["mask"]] = np.nan
    harness.check(op, implementation, arguments)


@pytest.mark.parametrize("w0", [-12, 12])
def test_the_weakest_and_strongest_decays(implementation, w0):
    def edit(arguments):
        weaken_decay(arguments)
        arguments["w0"][:] = w0

    harness.check(op, implementation, op.make("bfloat16", wide=True, edit=edit))


def test_other_platforms_run_the_definition(implementation, install):
    install(["90"])
    arguments = op.make("bfloat16", wide=True, B=1, T=20)
    with jax.default_device(jax.devices("cpu")[0]):
        harness.check_function(op, None, harness.bind(op, None), arguments)


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_rows_and_heads_are_not_gathered(implementation, mode):
    block.check_not_gathered(op, implementation, mode, op.make("bfloat16", wide=True, T=3, H=2))
