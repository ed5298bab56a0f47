"""The routes, errors and security checks that the HTTP client and server share."""

import ipaddress
import re
from http import HTTPStatus

from hemm_torch.backends.simulate import Simulator
from hemm_torch.core import HemmError, Parameters

HEALTH, SPEC, LIMITS = "/health", "/v1/spec", "/v1/limits"
# Keys go by the SHA-256 of their file, since the id inside one is whatever its sender wrote.
KEYS = "/v1/keys/{digest}"
RUN = KEYS + "/run"
DIGEST = re.compile("[0-9a-f]{64}")
BINARY = "application/octet-stream"


class Refusal(HemmError):
    """The error for a request that the server turns down, with the HTTP status of its answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return Refusal, (self.status, str(self))


def missing_keys() -> Refusal:
    return Refusal(HTTPStatus.NOT_FOUND, "The server does not have these keys. Upload them.")


def require_secure(backend: str, parameters: Parameters, security: int = 128) -> None:
    """Refuses the simulator and parameters below `security` bits. No option waives this over a network."""
    if backend == Simulator.name:
        raise HemmError("The simulate backend does not encrypt, so it is not for a network. Use a real backend.")
    if (parameters.security or 0) < security:
        raise HemmError(
            f"{parameters.description} is below {security}-bit security, so it is not for a network. Convert with "
            f"security={security}."
        )


def require_token(token: object) -> None:
    if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token)):
        raise HemmError("The token must be ASCII text without spaces, and not empty. Try secrets.token_urlsafe().")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
