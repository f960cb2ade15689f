"""What the ops that carry a state share: the way to an implementation, and the scans."""

from jax_rwkv.ops.recurrence._op import (
    Layout as Layout,
    Recurrence as Recurrence,
    head_limit as head_limit,
    step_backends as step_backends,
)
from jax_rwkv.ops.recurrence._tokens import (
    PoolRows as PoolRows,
    Step as Step,
    expand as expand,
    keep as keep,
    or_empty as or_empty,
    outer as outer,
    pooled as pooled,
    read as read,
    scan_tokens as scan_tokens,
)
