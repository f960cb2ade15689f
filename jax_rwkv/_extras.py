"""The check that optional dependencies are installed."""

import importlib.util
from typing import Any

NN_PACKAGES = ("flax", "optax", "safetensors")


def require_nn() -> None:
    """Raises ModuleNotFoundError, with the way out, unless the extra `nn` is installed."""
    missing = [name for name in NN_PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        raise ModuleNotFoundError(
            f"jax_rwkv's models, checkpoints and training need {', '.join(missing)}. "
            "Install the extra `nn`: pip install 'jax-rwkv[nn]'",
            name=missing[0],
        )


def import_optional(module: str, purpose: str) -> Any:
    """Imports a part of the extra `nn` that only one feature needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}. Install the extra `nn`: pip install 'jax-rwkv[nn]'",
            name=error.name,
        ) from error
