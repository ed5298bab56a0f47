"""The client's HTTP connection. It handles the URL, the token and TLS, and turns failures into `HemmError`s."""

import os
import ssl
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import partial

import httpx

from hemm_torch.core import HemmError
from hemm_torch.core.forks import renew_now_and_after_forks
from hemm_torch.deploy.http.protocol import BINARY, IDLE_SECONDS, Refusal, is_loopback, require_token
from hemm_torch.formats.disk import FilePath

_CONNECT_SECONDS = 10
_PASSING = (408, 409, 502, 503, 504)
# These come from a proxy, if they have no message of ours.
_CAUSES = {
    413: "A proxy in front of the server refuses a body of this size. Raise its limit.",
    502: "A proxy in front of the server cannot reach it. Check that the server runs.",
    503: "A proxy in front of the server has no server that is ready. Try again later.",
    504: "A proxy or gateway in front of the server timed out waiting for it. Raise its timeout, or check the server.",
}


class Unavailable(HemmError):
    """The server is busy or cannot be reached, so the same request may succeed later."""


class Transport:
    def __init__(self, url: str, token: str | None, certificate: FilePath | None, timeout: float | None) -> None:
        require_token(token)
        address = _parsed(url)
        self.url = str(address).rstrip("/")
        if certificate is not None and address.scheme != "https":
            raise HemmError(f"A certificate is given, but {self.url} has no TLS. Begin the URL with https://.")
        self._open = partial(
            httpx.Client,
            base_url=address,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=_trusted(certificate),
            # The client drops an idle connection before the server does.
            limits=httpx.Limits(max_connections=100, keepalive_expiry=IDLE_SECONDS - 10),
            # The environment's proxy has another loopback than ours.
            trust_env=not is_loopback(address.host),
        )
        self._client: httpx.Client | None = None
        self.timeout, self._closed = timeout, False
        self.silence_seconds: float | None = None
        """How long a connection may be silent before it counts as lost, if the server always answers soon."""
        renew_now_and_after_forks(self)

    def renew(self) -> None:
        """Forgets the connections. Processes that shared one would read each other's answers."""
        self._client, self._lock = None, threading.Lock()

    def close(self) -> None:
        self._closed = True
        if self._client:
            self._client.close()

    @property
    def _http(self) -> httpx.Client:
        with self._lock:
            if self._client is None:
                self._client = self._open()
                weakref.finalize(self, _close_in, os.getpid(), self._client)
            return self._client

    def send(
        self,
        method: str,
        path: str,
        body: Iterable[bytes] | None = None,
        size: int = 0,
        layer: str | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        may_lack: bool = False,
    ) -> httpx.Response:
        """Returns the answer to one request, if it is a success, or a 404 that `may_lack` allows."""
        if self._closed:
            raise HemmError(f"The connection to {self.url} is closed. Call hemm.connect again.")
        headers = {**(headers or {}), **({} if body is None else {"Content-Length": str(size), "Content-Type": BINARY})}
        query = None if layer is None else {"layer": layer}
        patience = min(filter(None, (self.timeout, self.silence_seconds)), default=None)
        timeout = httpx.Timeout(patience, connect=_CONNECT_SECONDS, pool=self.timeout)
        try:
            response = self._http.request(method, path, content=body, headers=headers, params=query, timeout=timeout)
        except httpx.HTTPError as error:
            if isinstance(error, httpx.ReadTimeout) and patience == self.timeout:
                raise self.too_late() from None
            if isinstance(error, httpx.ConnectError) and "[SSL: " in str(error) and "EOF" not in str(error):
                raise HemmError(
                    f"TLS with {self.url} failed: {error}. Check the URL, and give the server's certificate or its "
                    "issuer's as certificate=."
                ) from None
            raise Unavailable(
                f"{self.url} cannot be reached: {str(error).rstrip('.') or type(error).__name__}. Check the URL, and "
                "that the server runs."
            ) from None
        if response.is_success or (may_lack and response.status_code == 404):
            return response
        message = f"{self.url} answered {response.status_code}. {_detail(response)}"
        raise Unavailable(message) if response.status_code in _PASSING else Refusal(response.status_code, message)

    def too_late(self) -> HemmError:
        return HemmError(f"{self.url} did not answer in time. Give a longer timeout, or a smaller batch.")


def _close_in(process: int, client: httpx.Client) -> None:
    if os.getpid() == process:
        client.close()


def _parsed(url: str) -> httpx.URL:
    # The URL is not quoted, as it may hold a password.
    refusal = HemmError("The URL is not like http://127.0.0.1:8000. Give a scheme and a host, and no login or query.")
    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, TypeError):
        raise refusal from None
    located = address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) < 2**16
    if not located or address.userinfo or address.query or address.fragment:
        raise refusal
    return address


def _trusted(certificate: FilePath | None) -> ssl.SSLContext | bool:
    if certificate is None:
        return True
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(certificate)
    except (OSError, TypeError) as error:
        raise HemmError(f"The certificate {certificate} cannot be used: {error}. Give a PEM file.") from None
    return context


def _detail(response: httpx.Response) -> str:
    """Returns the server's error message, without the control characters that a terminal would obey."""
    if response.status_code in (502, 504):  # Our server never gives these.
        return _CAUSES[response.status_code]
    try:
        detail = str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        return _CAUSES.get(response.status_code, "Check that the URL is that of a hemm_torch server.")
    return "".join(character if character.isprintable() else " " for character in detail[:2000])
