"""Starts the processes of a part, on a real GPU or in a rehearsal, within the part's time."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commands import on_simulator

TORCH_SIDE = Path(__file__).with_name("torch_side.py")
FREE_BYTES = 24_000_000_000


class StepError(Exception):
    pass


@dataclass
class Outcome:
    """What a process printed as JSON, and what it took, as seen from outside."""

    result: Any
    seconds: float
    host_bytes: int
    device_bytes: int


class Machine:
    def __init__(self, aotload: str, folder: Path, *, rehearsal: bool, seconds: float) -> None:
        self.aotload, self.folder, self.rehearsal = aotload, folder, rehearsal
        self.deadline = time.monotonic() + seconds
        self.holder: subprocess.Popen[str] | None = None

    def python(self, script: Path, *arguments: object, kernels: Path | None = None) -> list[str]:
        fake = ["-m", "fake_h100", *(["--kernels", kernels] if kernels else [])]
        parts = [sys.executable, *(fake if self.rehearsal else []), script, *arguments]
        return [str(part) for part in parts]

    def torch(self, *arguments: object, **environment: str) -> Outcome:
        return self.measure(self.python(TORCH_SIDE, *arguments), environment)

    def generate(
        self, artifact: Path, prompt: list[int], count: int, *flags: str, kernels: str = "skip"
    ) -> Outcome:
        """Greedily. `kernels` is for the simulator."""
        command = [self.aotload, "generate", str(artifact), "--json", "--device", "cuda", *flags]
        command += ["--prompt-ids", ",".join(map(str, prompt)), "--temperature", "0"]
        command += ["--max-new-tokens", str(count)]
        if self.rehearsal:
            options = ("--memory", str(FREE_BYTES), "--kernels", kernels)
            command = [*on_simulator(*options, "--python", sys.executable), *command]
        return self.measure(command, {})

    def measure(self, command: list[str], environment: dict[str, str]) -> Outcome:
        self._device_peak()
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            started = time.monotonic()
            process = subprocess.Popen(
                command, stdout=stdout, stderr=stderr, env=os.environ | environment, process_group=0
            )
            limit = threading.Timer(
                self.deadline - started, os.killpg, (process.pid, signal.SIGKILL)
            )
            limit.start()
            try:
                _, status, usage = os.wait4(process.pid, 0)
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
            finally:
                limit.cancel()
            process.returncode, seconds = status, time.monotonic() - started
            stdout.seek(0)
            stderr.seek(0)
            if status != 0:
                why = "ran out of time" if time.monotonic() >= self.deadline else "failed"
                raise StepError(f"{' '.join(command)} {why}:\n{stderr.read()[-3000:]}")
            result = json.loads((stdout.read().splitlines() or ["null"])[-1])
        return Outcome(result, seconds, usage.ru_maxrss * 1024, self._device_peak())

    @contextlib.contextmanager
    def card_held_to_24_gb(self) -> Iterator[None]:
        """Another process takes the rest of the card, and watches what is free."""
        command = self.python(TORCH_SIDE, "hold", FREE_BYTES)
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as self.holder:
            yield
        self.holder = None

    def _device_peak(self) -> int:
        """How far the card's free memory has fallen since the last call, contexts included."""
        if self.holder is None or self.holder.stdin is None or self.holder.stdout is None:
            return 0
        print(file=self.holder.stdin, flush=True)
        if not (answer := self.holder.stdout.readline()):
            raise StepError("the process that holds the card has ended")
        return int(answer)
