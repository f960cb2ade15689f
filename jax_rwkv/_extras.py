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


def import_optional(module: str, purpose: str, extra: str = "nn") -> Any:
    """Imports a part of an extra that only one feature needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}. "
            f"Install the extra `{extra}`: pip install 'jax-rwkv[{extra}]'",
            name=error.name,
        ) from error
