"""The client's side of a job: it sends a request once, and asks for the result across any number of connections."""

import random
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import httpx

from hemm_torch.core import HemmError
from hemm_torch.deploy.http import protocol
from hemm_torch.deploy.http.transport import Transport, Unavailable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Call(Future[Any]):
    """The future result of a call. Unlike other futures, it can be cancelled while it runs.

    `progress` is the share of the server's work that is done, from 0 to 1.
    """

    progress = 0.0

    @staticmethod
    def in_background(work: Callable[["Call"], Any]) -> "Call":
        def run() -> None:
            try:
                settle = partial(call.set_result, work(call))
            except BaseException as error:
                settle = partial(call.set_exception, error)
            # It has been pending until now, as only then `cancel` succeeds.
            if call.set_running_or_notify_cancel():
                settle()

        call = Call()
        threading.Thread(target=run, daemon=True).start()
        return call

    def running(self) -> bool:
        return not self.done()

    def stop_if_cancelled(self) -> None:
        if self.cancelled():
            raise CancelledError


class RemoteJob:
    """One job on the server. It is sent again only if the server does not have it."""

    def __init__(self, transport: Transport, retry_seconds: float, call: Call) -> None:
        self._transport, self._retry_seconds, self.call = transport, retry_seconds, call
        self.name = secrets.token_hex(32)
        self._path = protocol.JOB.format(name=self.name)
        self.advanced()

    def advanced(self) -> None:
        """Notes that the job has got further, so that the time for retries starts anew."""
        self._give_up: float | None = None
        self._pause = _FIRST_PAUSE

    def result(self, send: Callable[[], httpx.Response]) -> httpx.Response:
        """Returns the last answer. `send` makes the request that starts the job."""
        try:
            return self._awaited(send)
        except (KeyboardInterrupt, CancelledError, HemmError) as error:
            if not isinstance(error, Unavailable | protocol.Refusal):
                with suppress(HemmError):  # The server will then notice that nobody asks.
                    self._transport.send("DELETE", self._path)
            raise

    def _awaited(self, send: Callable[[], httpx.Response]) -> httpx.Response:
        transport, sent, accepted = self._transport, False, None
        while True:
            self.call.stop_if_cancelled()
            try:
                response = transport.send("GET", self._path, may_lack=True) if sent else None
                if response is None or response.status_code == HTTPStatus.NOT_FOUND:
                    sent, response = True, send()
            except Unavailable as error:
                self._wait_after(error)
                continue
            if response.status_code != HTTPStatus.ACCEPTED:
                return response
            self.advanced()
            accepted = accepted or time.monotonic() - protocol.POLL_SECONDS
            if transport.timeout and time.monotonic() - accepted > transport.timeout:
                raise transport.too_late()
            with suppress(ValueError, LookupError, TypeError):
                self.call.progress = max(self.call.progress, min(1.0, float(response.json()["progress"])))

    def _wait_after(self, error: Unavailable) -> None:
        """Pauses, longer each time, or raises the error if the server has been unavailable for too long."""
        self._give_up = self._give_up or time.monotonic() + self._retry_seconds
        if (left := self._give_up - time.monotonic()) <= 0:
            raise error
        # Clients that were refused together must not return together.
        time.sleep(min(left, self._pause * random.SystemRandom().uniform(0.5, 1)))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
