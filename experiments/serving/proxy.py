"""A TCP proxy on loopback that acts like a real network: it is slow, and it cuts connections that are idle."""

import asyncio
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx

_PIECE_BYTES = 2**16


@dataclass
class Proxy:
    """Its settings may change while it runs."""

    port: int
    """The server's."""
    bandwidth: float = math.inf
    """The bytes a second in each direction."""
    latency: float = 0.0
    """The seconds of a round trip."""
    idle_seconds: float = math.inf
    cut_after: float = math.inf
    """Cuts the connection, once, when this many bytes have gone up in all."""
    url: str = ""
    connections: int = 0
    cuts: int = 0
    nbytes: list[int] = field(default_factory=lambda: [0, 0])
    """What has gone up, and what has come down."""

    async def connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        with suppress(OSError, asyncio.CancelledError):
            their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self.port)
            active = [asyncio.get_running_loop().time()]
            ways = (reader, their_writer), (their_reader, writer)
            jobs = [self._idle(active), *(self._carry(*ends, way, active) for way, ends in enumerate(ways))]
            _, rest = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
            for task in rest:
                task.cancel()
            their_writer.close()
        writer.close()

    async def _idle(self, active: list[float]) -> None:
        while (left := active[0] + self.idle_seconds - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(min(left, 1))
        self.cuts += 1

    async def _carry(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: int, active: list[float]
    ) -> None:
        loop, free = asyncio.get_running_loop(), 0.0
        travelling: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(2**10)

        async def deliver() -> None:
            with suppress(OSError):
                while (item := await travelling.get())[1]:
                    await asyncio.sleep(item[0] - loop.time())
                    writer.write(item[1])
                    await writer.drain()

        delivery = asyncio.create_task(deliver())
        with suppress(OSError):
            while piece := await reader.read(_PIECE_BYTES):
                self.nbytes[way] += len(piece)
                if self.nbytes[0] >= self.cut_after:
                    self.cut_after, self.cuts = math.inf, self.cuts + 1
                    break
                active[0] = free = max(free, loop.time()) + len(piece) / self.bandwidth
                await travelling.put((free + self.latency / 2, piece))
        await travelling.put((0.0, b""))
        await delivery


@contextmanager
def proxied(url: str, **settings: float) -> Iterator[Proxy]:
    """Runs a proxy for the loopback server at `url` in a thread. Clients connect to the proxy's own `url`."""
    proxy, loop = Proxy(httpx.URL(url).port or 80, **settings), asyncio.new_event_loop()  # type: ignore[arg-type]
    server = loop.run_until_complete(asyncio.start_server(proxy.connect, "127.0.0.1", 0))
    proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield proxy
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.wait([*tasks, loop.create_task(asyncio.sleep(0))]))
        loop.close()
