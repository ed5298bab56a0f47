"""Progress on standard error. It shows only on a terminal, and only for work that takes a while."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

TICK_SECONDS = 0.5


@contextmanager
def progress(label: str, total: float | None = None, **style: Any) -> Iterator[Any]:
    """Yields a tqdm bar to `update`, which shows only the time if there is no `total`. A thread keeps it ticking."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}" if total else "{desc}: {elapsed}"
    style = style or {"bar_format": layout}
    finished = threading.Event()
    with tqdm(desc=label, total=total, disable=None, leave=False, delay=TICK_SECONDS, miniters=0, **style) as bar:

        def tick() -> None:
            while not finished.wait(TICK_SECONDS):
                bar.update(0)

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield bar
        finally:
            finished.set()
            clock.join()
