"""Records delta_rule.npz: what other libraries' plain PyTorch loops give, with their gradients.

Needs torch, einops and transformers, and fla-core's wheel, which is read and not installed:

    python record_delta_rule.py fla_core-0.6.2-py3-none-any.whl delta_rule.npz
"""

import sys
import zipfile

import numpy as np
import torch
import transformers
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

wheel, out = sys.argv[1:]
fla = {}
exec(zipfile.ZipFile(wheel).read("fla/ops/kda/naive.py"), fla)


def gated_deltanet(q, k, v, log_decay, beta, state):
    q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))  # As Qwen3-Next's layer does.
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return torch_recurrent_gated_delta_rule(
        q, k, v, g=log_decay, beta=beta, initial_state=state, **options
    )


def kda(q, k, v, log_decay, beta, state):
    return fla["naive_recurrent_kda"](q, k, v, log_decay, beta, None, state, True)


rng = np.random.default_rng(0)
recorded = {"transformers": transformers.__version__}
for function, decays in ((gated_deltanet, (1, 19, 4)), (kda, (1, 19, 4, 6))):
    drawn = {
        "q": rng.normal(size=(1, 19, 2, 6)),
        "k": rng.normal(size=(1, 19, 2, 6)) / 4,
        "v": rng.normal(size=(1, 19, 4, 5)),
        "log_decay": -np.exp(rng.normal(-2, 1, decays)),
        "beta": rng.uniform(0, 2, (1, 19, 4)),
        "state": rng.normal(size=(1, 4, 6, 5)),
    }
    inputs = {name: torch.tensor(x).float().requires_grad_() for name, x in drawn.items()}
    y, final = function(**inputs)
    ((y**2).sum() / 2 + (final**2).sum() / 2).backward()
    arrays = inputs | {"y": y, "final": final} | {f"d_{n}": x.grad for n, x in inputs.items()}
    recorded |= {f"{function.__name__}.{n}": x.detach().numpy() for n, x in arrays.items()}
np.savez_compressed(out, **recorded)
