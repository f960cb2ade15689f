"""All that knows XLA: how a kernel becomes a JAX function that transforms and shards."""

from jax_rwkv._versions import require_jax

require_jax()  # Before any module here fails on a name that an older JAX lacks.

from jax_rwkv._binding._backends import Backend as Backend, Backends as Backends
from jax_rwkv._binding._custom_call import custom_call as custom_call
from jax_rwkv._binding._deferred import Deferred as Deferred
from jax_rwkv._binding._internals import varying_axes as varying_axes, zeros_of as zeros_of
from jax_rwkv._binding._kernel import Kernel as Kernel, LinearKernel as LinearKernel
from jax_rwkv._binding._options import compiler_options as compiler_options
from jax_rwkv._binding._placement import (
    Placement as Placement,
    common_placement as common_placement,
    detach_if_empty as detach_if_empty,
)
from jax_rwkv._binding._split import Axes as Axes, split_call as split_call
from jax_rwkv._binding._sums import matmul as matmul, sums_dtype as sums_dtype
