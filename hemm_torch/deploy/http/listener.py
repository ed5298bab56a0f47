"""Binds the server's socket, sets up TLS, and runs uvicorn in a thread."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from hemm_torch.core import HemmError
from hemm_torch.deploy.http.settings import Settings

_SHUTDOWN_SECONDS = 5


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
def listening(app: FastAPI, listener: socket.socket, settings: Settings) -> Iterator[str]:
    """Serves `app` from a thread for the length of a `with` block, and yields its URL."""
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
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
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.005)
            if not thread.is_alive():
                raise HemmError("The server did not start; its error is above. Give another host or port.")
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield f"{'https' if config.is_ssl else 'http'}://{host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
