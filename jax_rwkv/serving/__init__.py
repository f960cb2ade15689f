"""OpenAI's HTTP interface to an engine. docs/serving.md is the manual."""

from jax_rwkv._extras import import_optional

for _package in ("fastapi", "uvicorn", "prometheus_client"):
    import_optional(_package, "Serving", "serve")

from jax_rwkv.serving._server import Server
from jax_rwkv.serving._settings import Limits

__all__ = ["Limits", "Server"]
