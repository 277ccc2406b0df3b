"""Tells on stderr what an export is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def step(title: str, detail: Callable[[], str] = str) -> Iterator[None]:
    """A terminal gets one line that is kept up to date, and a log a line each half minute."""
    started, ended, is_terminal = time.monotonic(), threading.Event(), sys.stderr.isatty()
    stream = sys.stderr  # the step may redirect it

    def show(end: str) -> None:
        line = f"{title}: {detail()}{time.monotonic() - started:.0f} s"
        print(f"\r{line}\x1b[K" if is_terminal else line, end=end, file=stream, flush=True)

    def keep_showing() -> None:
        show("" if is_terminal else "\n")
        while not ended.wait(0.5 if is_terminal else 30):
            show("" if is_terminal else "\n")

    clock = threading.Thread(target=keep_showing, daemon=True)
    clock.start()
    try:
        yield
    finally:
        ended.set()
        clock.join()
        show("\n")
