"""Binds the server's socket, sets up TLS, and runs uvicorn in a thread."""

import asyncio
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from hemm_torch.core import HemmError
from hemm_torch.deploy.http.jobs import Jobs
from hemm_torch.deploy.http.protocol import IDLE_SECONDS
from hemm_torch.deploy.http.settings import Settings

HEADER_SECONDS = 10.0
_SHUTDOWN_SECONDS = 2


class _Connection(H11Protocol):
    """Closes a connection whose headers do not arrive in time. uvicorn itself would wait for ever."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._time_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_headers()

    def _time_headers(self) -> None:
        in_request = self.cycle is not None and not self.cycle.response_complete
        if in_request and self._timer:
            self._timer.cancel()
            self._timer = None
        elif not (in_request or self._timer):
            self._timer = self.loop.call_later(HEADER_SECONDS, self.transport.abort)


class _Server(uvicorn.Server):
    """Looks after the jobs, and lets them finish before it stops listening, since their clients come back for them."""

    def __init__(self, config: uvicorn.Config, jobs: Jobs, drain_seconds: float) -> None:
        super().__init__(config)
        self._jobs, self._drain_seconds = jobs, drain_seconds

    async def on_tick(self, counter: int) -> bool:
        self._jobs.sweep()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._jobs.draining, deadline = True, time.monotonic() + self._drain_seconds
        while not (self._jobs.is_idle or self.force_exit) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            self._jobs.sweep()
        await self._jobs.close()
        await super().shutdown(sockets)


def bound_socket(settings: Settings) -> socket.socket:
    """Returns a socket that is bound but not yet listening. If uvicorn failed to bind, it would exit the process."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns Nagle's delay off only where the protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise HemmError(
            f"The server cannot listen on {settings.host}, port {settings.port}: {error}. Give another host or port."
        ) from error
    return listener


@contextmanager
def listening(app: FastAPI, jobs: Jobs, listener: socket.socket, settings: Settings) -> Iterator[str]:
    """Serves `app` from a thread for the length of a `with` block, and yields its URL."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.private_key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise HemmError(
            f"The certificate {settings.certificate} and its private key cannot be used: {error}. Give a matching "
            "pair of PEM files."
        ) from error
    server, ended = _Server(config, jobs, settings.drain_seconds), threading.Event()

    def run() -> None:
        try:
            server.run([listener])
        finally:
            ended.set()

    threading.Thread(target=run, daemon=True).start()
    try:
        while not server.started:
            if ended.wait(0.005):
                raise HemmError("The server did not start; its error is above. Give another host or port.")
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield f"{'https' if config.is_ssl else 'http'}://{host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        try:
            ended.wait()
        finally:  # A second Ctrl-C cuts the draining short.
            server.force_exit = True
            ended.wait()
