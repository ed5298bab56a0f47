"""The server's worker processes, which do all its computing.

SEAL and OpenFHE hold the GIL, some calls for seconds, so in a thread they would stop the server from answering. A
process can also crash or run out of memory at the cost of just one request.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from multiprocessing.connection import Connection
from typing import Any

import torch

from hemm_torch.client.hybrid.server import ServerModel
from hemm_torch.core import HemmError
from hemm_torch.deploy import files
from hemm_torch.deploy.http.protocol import Refusal
from hemm_torch.deploy.http.service import Service
from hemm_torch.deploy.http.settings import Settings
from hemm_torch.model.module import EncryptedModel

_log = logging.getLogger(__name__)


class Worker:
    """A process that runs a `Service`. If it has died, the next call starts it again."""

    def __init__(self, model: EncryptedModel | ServerModel, settings: Settings) -> None:
        self._model = model
        self._arguments = (max(1, torch.get_num_threads() // settings.workers), settings.max_key_memory_bytes)
        self._thread = ThreadPoolExecutor(1)
        self._process: Any = None

    def start(self) -> None:
        model, context = files.to_bytes(self._model), _context()
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, *self._arguments), daemon=True)
        try:
            with theirs:
                process.start()
            self._process = process
            self._pipe.send_bytes(model)
            self._reply()
        except (EOFError, OSError):
            raise HemmError(
                "The server's worker process ended as it started; its error is above. In a script, start the server "
                "under `if __name__ == '__main__':`."
            ) from None

    def call(self, method: Callable[..., Any], *args: Any) -> Any:
        """Runs a method of `Service` in the worker's process, and waits for its result."""
        if not self._process.is_alive():
            self.start()
        try:
            self._pipe.send((method, args))
            return self._reply()
        except (EOFError, OSError):
            self._end_process()
            raise Refusal(
                HTTPStatus.INTERNAL_SERVER_ERROR,
                "The server's worker ended during this request, perhaps for lack of memory. Send a smaller batch.",
            ) from None

    async def perform(self, method: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self.call, method, *args))

    def stop(self) -> None:
        self._end_process()
        self._thread.shutdown()
        # The thread may have been starting another.
        self._end_process()

    def _end_process(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()

    def _reply(self) -> Any:
        if isinstance(reply := self._pipe.recv(), Refusal):
            raise reply
        return reply


class Pool:
    """Lends idle workers to requests, first come, first served."""

    def __init__(self, workers: list[Worker]) -> None:
        self._idle, self._available = list(workers), asyncio.Semaphore(len(workers))

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[Worker]:
        async with self._available:
            # The latest to work is the likeliest to have the keys in memory.
            worker = self._idle.pop()
            try:
                yield worker
            finally:
                self._idle.append(worker)


def _context() -> Any:
    """Picks a start method. A plain fork could inherit held locks; a fork server cannot, and imports PyTorch once."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return context


def _work(pipe: Connection, threads: int, max_key_bytes: int) -> None:
    # Ctrl-C reaches the whole process group, and the server decides when its workers stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_server, daemon=True).start()
    torch.set_num_threads(threads)
    try:
        service = Service(files.from_bytes(pipe.recv_bytes(), kind="model", name="The model"), max_key_bytes)
    except HemmError as error:
        pipe.send(Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, str(error)))
        return
    with suppress(EOFError, OSError):
        pipe.send(None)
        while True:
            method, args = pipe.recv()
            pipe.send(_outcome(method, service, *args))


def _outcome(method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(*args)
    except Refusal as refusal:
        return refusal
    except HemmError as error:
        return Refusal(HTTPStatus.BAD_REQUEST, str(error))
    except Exception as error:
        _log.exception("A request failed.")
        return Refusal(
            HTTPStatus.INTERNAL_SERVER_ERROR, f"The server failed with {type(error).__name__}. Its log says more."
        )


def _exit_with_server() -> None:
    server = multiprocessing.parent_process()
    assert server is not None
    server.join()
    os._exit(0)
