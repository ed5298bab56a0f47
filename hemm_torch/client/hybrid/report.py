"""Reports which layers of a hybrid model run where, and what their round trips have cost so far."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass

from hemm_torch.core import duration, size, table


@dataclass(frozen=True)
class Traffic:
    round_trips: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    client_seconds: float = 0.0
    """The time spent encrypting and decrypting."""
    server_seconds: float = 0.0
    """The time spent waiting for the server."""

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*(x + y for x, y in zip(astuple(self), astuple(other), strict=True)))

    def cells(self) -> list[str]:
        sizes, times = (self.bytes_up, self.bytes_down), (self.client_seconds, self.server_seconds)
        return [f"{self.round_trips:,}", *map(size, sizes), *map(duration, times)]


@dataclass(frozen=True)
class Link:
    """The network between client and server."""

    bandwidth: float = 12.5e6
    """The bytes a second, in either direction."""
    latency: float = 0.02
    """The seconds of a round trip."""

    def seconds(self, traffic: Traffic) -> float:
        return traffic.round_trips * self.latency + (traffic.bytes_up + traffic.bytes_down) / self.bandwidth

    def __str__(self) -> str:
        return f"{8 * self.bandwidth / 1e6:,.4g} Mbit/s and {1000 * self.latency:.4g} ms"


@dataclass(frozen=True, repr=False)
class Report:
    layers: Mapping[str, Traffic]
    """The traffic of each layer that the server runs, by name. A shared request counts for the one that sent it."""
    client_layers: list[str]
    """The outermost modules that run wholly on the client."""
    key_sets: int
    key_bytes: int
    """The total size of all public keys, which a server needs only once."""
    security: int | None
    """The least security of any set of keys, in bits, or `None` if one is insecure or simulated."""
    link: Link = Link()

    @property
    def total(self) -> Traffic:
        return sum(self.layers.values(), Traffic())

    @property
    def link_seconds(self) -> float:
        """The predicted time that all this traffic spends on the link."""
        return self.link.seconds(self.total)

    def __repr__(self) -> str:
        header = ["on the server", "round trips", "up", "down", "client", "server"]
        rows = [[name, *traffic.cells()] for name, traffic in (*self.layers.items(), ("total", self.total))]
        protection = f"{self.security}-bit security" if self.security else "INSECURE"
        return (
            f"{table([header, *rows])}\n"
            f"On the client, in the clear: {', '.join(self._client_patterns()) or 'no other layer'}.\n"
            f"On a link of {self.link}, the traffic takes {duration(self.link_seconds)}.\n"
            f"Public keys: {size(self.key_bytes)} in {self.key_sets} set(s), {protection}."
        )

    def _client_patterns(self) -> list[str]:
        """Lists the client's layers. Names that differ only in numbers become one glob, unless the server runs some."""
        remote, local = [_unnumbered(name) + "." for name in self.layers], list(map(_unnumbered, self.client_layers))
        patterns = (
            pattern if local.count(pattern) > 1 and not any(x.startswith(f"{pattern}.") for x in remote) else name
            for name, pattern in zip(self.client_layers, local, strict=True)
        )
        return list(dict.fromkeys(patterns))


def _unnumbered(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)
