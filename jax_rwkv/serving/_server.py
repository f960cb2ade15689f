"""The socket, and the life of a server."""

import asyncio
import re
import socket
import sys

import uvicorn

from jax_rwkv import chat
from jax_rwkv.generation import Engine, Sampling
from jax_rwkv.serving._routes import make_app
from jax_rwkv.serving._settings import PATIENCE_SECONDS, Limits, Settings
from jax_rwkv.serving._worker import Worker

BACKLOG = 2048
# The engine's thread may wait this long for the interpreter after each call to JAX. Python's own
# 5 ms would add up to more than a step.
SWITCH_SECONDS = 5e-4
DEFAULT_LIMITS, DEFAULT_SAMPLING = Limits(), Sampling()


class _Uvicorn(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hangs up on what a second Ctrl-C leaves open, or each would end in a traceback."""
        await super().shutdown(sockets)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*self.server_state.tasks)


class Server:
    """Takes the port and warms the engine up. Clients may then connect, and `run` answers them.

    Args:
      engine: with a tokenizer. Nothing else may step it while the server runs.
      name: of the model, as clients give it.
      port: 0 takes any that is free; `url` says which.
      api_key: that clients must send, for all routes but /health.
      sampling, think: for what a request leaves unsaid.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        limits: Limits = DEFAULT_LIMITS,
        sampling: Sampling = DEFAULT_SAMPLING,
        think: chat.Think | None = None,
    ) -> None:
        if engine.tokenizer is None:
            raise ValueError("Server: the engine needs a tokenizer: Engine(model, tokenizer).")
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise ValueError("Server: the API key must be printable ASCII: not empty, no spaces.")
        chat.ReplyReader(think=think)  # Checks the mode.
        self._worker = Worker(engine, limits.queue)
        settings = Settings(name, engine.tokenizer, limits, sampling, think)
        app = make_app(self._worker, settings, api_key)
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, backlog=BACKLOG
        )
        self._uvicorn = _Uvicorn(config)
        self._socket = _bound(host, port)
        try:
            engine.warm_up()
            self._socket.listen(BACKLOG)
        except BaseException:
            self._socket.close()
            raise
        host, port = self._socket.getsockname()[:2]
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def url(self) -> str:
        return self._url

    def run(self) -> None:
        """Serves until `stop` or, in the main thread, SIGTERM or SIGINT.

        If the engine raises, the open requests get an error, and `run` raises it too.
        """
        loops = self._uvicorn.config.get_loop_factory()
        interval = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            with self._socket, asyncio.Runner(loop_factory=loops) as runner:
                runner.run(self._serve())
        finally:
            sys.setswitchinterval(interval)

    def stop(self) -> None:
        """Takes no more requests; `run` returns once the open ones have ended. For any thread."""
        self._uvicorn.should_exit = True

    async def _serve(self) -> None:
        working = asyncio.create_task(self._worker.run())
        working.add_done_callback(lambda _: self.stop())
        await self._uvicorn.serve([self._socket])
        if not working.cancel():
            working.result()


def _bound(host: str, port: int) -> socket.socket:
    try:
        first = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener, address = socket.socket(*first[:3]), first[4]
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise OSError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * PATIENCE_SECONDS)
    return listener
