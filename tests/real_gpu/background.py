"""Runs the steps apart from the command that started them, for another command to watch."""

import fcntl
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

STILL_RUNNING = 3


def start(folder: Path, arguments: list[str]) -> None:
    """The run keeps its log locked for as long as it lives."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log.txt").open("a") as log:
        if not _can_lock(log.fileno()):
            sys.exit(f"error: a run is still writing to {folder}")
        log.truncate(0)
        (folder / "report.json").unlink(missing_ok=True)
        command = [sys.executable, sys.argv[0], *arguments]
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def watch(folder: Path, seconds: float) -> int:
    """Prints the log as it grows, and gives the exit status."""
    deadline, report = time.monotonic() + seconds, folder / "report.json"
    if not (folder / "log.txt").exists():
        sys.exit(f"error: no run in the background has written to {folder}")
    with (folder / "log.txt").open() as log:
        while not (has_ended := _can_lock(log.fileno())) and time.monotonic() < deadline:
            print(log.read(), end="")
            time.sleep(0.2)
        print(log.read(), end="")
    if not has_ended:
        print("still running; watch again")
        return STILL_RUNNING
    return int(not (report.exists() and json.loads(report.read_text())["has_passed"]))


def copy(folder: Path, target: Path) -> None:
    for name in ("log.txt", "report.json", "artifacts.tar.gz"):
        if (folder / name).exists():
            shutil.copy(folder / name, target)


def _can_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
