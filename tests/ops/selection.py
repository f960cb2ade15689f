"""Which tests the earlier generations take by default. `pytest --exhaustive` runs the rest too.

They share WKV-7's checks and dispatch, and compiling each case is what takes time. Each still goes
through every transformation and sharding mode.
"""

import re

import cases

_TYPICAL = r"(?=.*cuda)|(?=.*wkv[64]-)(?=.*float32)"  # The pure-JAX cases share a compilation.
_KERNELS = r"(?=.*cuda)(?!.*wkv5_step)"  # wkv5_step runs on the kernels of wkv6_step.
_OWN_KERNELS = r"(?=.*cuda)(?!.*wkv5)"

# By test, a pattern that the ids of its default cases match.
_DEFAULT = {
    "every_argument": rf"{_KERNELS}|(?=.*float32)(?!.*_step.*reference)",
    "required_arguments_only": rf"{_KERNELS}(?=.*bfloat16)",
    "float32_coefficients_beside_16_bit_activations": _KERNELS,
    "odd_sizes": rf"{_OWN_KERNELS}(?!.*pooled)|cuda-wkv5-T17",
    "an_unused_output_needs_no_cotangent": r"wkv[64]-cuda",
    "every_run_gives_the_same_bits": _OWN_KERNELS,
    "small_launches": rf"{_KERNELS}(?=.*(bfloat16-64|float32-128))|wkv6-float16",
    "strong_decay_at_the_edges_of_chunks": r"(?=.*cuda)(?=.*(100|inf))|wkv6-xla--inf-float32",
    "strong_decay_at_every_step": _OWN_KERNELS,
    "wide_range_of_decay": _KERNELS,
    "weak_decay_is_not_rounded_away": r"(?=.*cuda)(?=.*bfloat16)",
    "the_state_is_indexed_key_then_value": _TYPICAL,
    "what_rows_share_gets_the_sum_of_their_gradients": _KERNELS,
    "a_step_takes_a_shared_or_empty_state": _KERNELS,
    "chained_calls_match_one_pass": _OWN_KERNELS,
    "padding_is_inert_whatever_it_holds": _TYPICAL,
    "packed_documents_match_separate_runs": _TYPICAL,
    "a_reset_clears_a_state_of_nan": _TYPICAL,
    "nan_stays_in_its_document": _TYPICAL,
    "xla_saves_one_state_per_chunk": "",
    "rows_and_heads": r"full",
    "a_replicated_state_sums_its_gradient_across_devices": _OWN_KERNELS,
    "a_pool_split_by_heads": "",
    "a_donated_pool_split_by_heads_stays_in_place": _OWN_KERNELS,
    "any_other_axis_gives_right_values_or_says_what_to_do": _OWN_KERNELS,
    "vmap_of_the_gradient": rf"{_KERNELS}|(?=.*cuda)(?=.*parameters)|(?=.*xla)(?=.*-all)",
    "eager": r"(?=.*cuda)|wkv[64]-xla",
    "second_derivatives": r"(?=.*cuda)(?=.*reverse)",
    "forward_mode": r"(?=.*xla)",
    "with_jit_disabled": _OWN_KERNELS,
    "one_export_serves_cuda_tpu_and_cpu": "",
    "the_tpu_program_is_made_of_precise_matrix_products": "",
    "no_loop_in_training_goes_token_by_token": "",
    "a_donated_state_is_reused": _KERNELS,
    "a_required_kernel_is_refused_on_the_cpu": "",
}
_WHOLE_FILES = {
    "test_errors": "",
    "test_large": "",
    "test_pools": _KERNELS,
    "test_parallel": "",
    "test_transformations": r"(?=.*cuda)",
}


def _repeats_xla(item, parameters):
    """For a step and for mHC, "reference" and "xla" are one function."""
    op = parameters.get("op", parameters.get("any_op"))
    if op is None or parameters.get("implementation") != "reference":
        return False
    same = "_step" in op.name or "S" in op.sizes
    return (
        same
        and item.path.stem in ("test_values", "test_transformations")
        and item.originalname != "test_every_argument"
    )


def is_default(item):
    spec, earlier = getattr(item, "callspec", None), cases.EARLIER_GENERATIONS
    if spec is not None and _repeats_xla(item, spec.params):
        return False
    if spec is None or not any(x is op for x in spec.params.values() for op in earlier):
        return True
    name = item.originalname.removeprefix("test_")
    pattern = _DEFAULT.get(name, _WHOLE_FILES.get(item.path.stem))
    return pattern is not None and re.match(pattern, spec.id) is not None


# One op for each kind of `Kernel`: with a residual, on a pool, linear, and without a residual.
_BINDING = (
    r"(?=.*cuda)(?=.*[-\[](wkv7|wkv7_step_pooled|mm8|post_op)[-\]])(?!.*(plain|flags|any_other))",
    r"test_(one_export|checkpoint_saves|forward_mode).*\[(wkv7|mm8)(-xla)?\]",
    r"test_(rows_and_columns|state_mask_and_reset.bfloat16|heads_may_stay).*cuda(?!-six)",
    r"test_a_second_process_runs|test_importing",
)


def is_binding(item):
    """For `pytest --binding`: the tests of all that the ops use of JAX's internals."""
    return any(re.match(pattern, item.name) for pattern in _BINDING)
