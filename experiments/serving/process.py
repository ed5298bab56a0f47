"""A server in a process of its own, on loopback."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

import hemm_torch as hemm


class ServerProcess:
    def __init__(self, folder: Path) -> None:
        self._folder, self._port = folder, 0

    def start(self) -> None:
        """On the port that it had before, if any."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._folder, self._port, theirs))
        self._process.start()
        theirs.close()
        self.url: str = ours.recv()
        self._port = httpx.URL(self.url).port or 0

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def stored_keys(self) -> dict[str, int]:
        """The inode of each file, which an upload would change."""
        return {path.name: path.stat().st_ino for path in (self._folder / "keys").glob("*.keys")}

    def memory_bytes(self) -> int:
        """Of the server and its workers, with shared pages divided among their users. It needs Linux."""
        parents = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                parents[int(entry.name)] = int((entry / "stat").read_text().rpartition(")")[2].split()[1])
            except OSError:  # it has just ended
                continue
        family = [self._process.pid]
        for member in family:
            family += [pid for pid, parent in parents.items() if parent == member]
        summaries = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family)
        return 1024 * sum(int(summary.partition("Pss:")[2].split()[0]) for summary in summaries)


@contextmanager
def server_process(model: hemm.EncryptedModel) -> Iterator[ServerProcess]:
    with TemporaryDirectory() as folder:
        hemm.save(model, Path(folder) / "model.hemm")
        server = ServerProcess(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.kill()


def _serve(folder: Path, port: int, pipe: Connection) -> None:
    hemm.serve(hemm.load(folder / "model.hemm"), port=port, key_directory=folder / "keys", ready=pipe.send)
