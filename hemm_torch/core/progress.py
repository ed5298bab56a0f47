"""Progress bars on standard error, which show only for work that takes a while."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

_T = TypeVar("_T")
TICK_SECONDS = 0.5
_QUIET_SECONDS = 2.0
_STAGES = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} so far, about {remaining} left"

# The bar, and the shares of it at which the running stage starts and ends.
_running: ContextVar[tuple[Any, float, float] | None] = ContextVar("progress", default=None)


@contextmanager
def progress(label: str, total: float | None = None, **options: Any) -> Iterator[Any]:
    """Yields a tqdm bar to `update`, which shows only the time if there is no `total`. A thread keeps it ticking."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}" if total else "{desc}: {elapsed}"
    options = {"disable": None, "delay": TICK_SECONDS} | (options or {"bar_format": layout})
    finished = threading.Event()
    with tqdm(desc=label, total=total, leave=False, miniters=0, mininterval=TICK_SECONDS / 5, **options) as bar:

        def tick() -> None:
            while not finished.wait(TICK_SECONDS):
                bar.update(0)

        (ticker := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield bar
        finally:
            finished.set()
            ticker.join()


@contextmanager
def staged_progress(shown: bool | None) -> Iterator[None]:
    """Shows the `stage`s within it after a few seconds. With `None` it does so only on a terminal or in a notebook."""
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    with progress("", 1.0, bar_format=_STAGES, delay=_QUIET_SECONDS, smoothing=0, disable=not shown) as bar:
        token = _running.set((bar, 0.0, 0.0) if shown else None)
        try:
            yield
        finally:
            _running.reset(token)


def stage(name: str, share: float) -> None:
    """Ends the running stage and starts the next, which takes about this share of the whole time."""
    if running := _running.get():
        bar, _, end = running
        bar.set_description_str(name, refresh=False)
        _running.set((bar, end, min(1.0, end + share)))
        advance(0)


def advance(share: float) -> None:
    """Tells the bar that this share of the running stage is done. The bar never moves back."""
    if running := _running.get():
        bar, start, end = running
        bar.update(max(0.0, start + share * (end - start) - bar.n))


def tracked(items: Sequence[_T]) -> Iterator[_T]:
    """Yields the items, and advances the bar through the running stage as they are used."""
    for number, item in enumerate(items):
        advance(number / len(items))
        yield item
