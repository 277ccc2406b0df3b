"""Starts the processes of a step, on a real GPU or on the simulator, and ends them in time."""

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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from commands import on_simulator
from report import FailedError, SkippedError, TimedOutError

HERE = Path(__file__).parent
#: The process groups that are running, for `end_all`.
_groups: set[int] = set()


@dataclass
class Outcome:
    """What a process printed, and what it took, as seen from outside."""

    stdout: str
    seconds: float
    #: The kernel's count of its resident peak.
    host_bytes: int
    #: How far the driver's free memory fell, contexts included. It needs `Machine.holding`.
    device_bytes: int = 0

    @property
    def result(self) -> Any:
        return json.loads(self.stdout.splitlines()[-1])


@dataclass(frozen=True)
class Machine:
    aotload: str
    wheel: Path
    folder: Path
    is_simulated: bool
    #: By `time.monotonic`.
    deadline: float
    environment: dict[str, str] = field(default_factory=dict)
    #: What the simulated card has, or the process that keeps the rest of the real one.
    card: int | subprocess.Popen[str] | None = None

    def within(self, seconds: float) -> "Machine":
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def setting(self, **variables: str) -> "Machine":
        return replace(self, environment=self.environment | variables)

    @property
    def torchs_device(self) -> str:
        """torch cannot compute on the simulator, so a rehearsal gives it stand-ins for the CPU."""
        return "cpu" if self.is_simulated else "cuda"

    def needs_a_gpu(self, what: str) -> None:
        if self.is_simulated:
            raise SkippedError(f"the simulator cannot run {what}")

    @contextlib.contextmanager
    def holding(self, free_bytes: int) -> Iterator["Machine"]:
        """A machine whose card has no more than that free, and is watched."""
        if self.is_simulated:
            yield replace(self, card=free_bytes)
            return
        command, pipe = _call(HERE / "driver.py", "hold", free_bytes), subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as holder:
            try:
                yield replace(self, card=holder)
            finally:
                holder.kill()

    def torch(self, function: str, *arguments: object, wheel: bool = False) -> Outcome:
        """A function of `torch_side`. In a rehearsal its GPU is one that can only export."""
        python, *call = _call(HERE / "torch_side.py", function, *arguments)
        fake = ["-m", "fake_h100"] if self.is_simulated else []
        return (self.with_wheel() if wheel else self).run([python, *fake, *call])

    def bandwidth(self) -> int:
        return int(self.on_card(_call(HERE / "driver.py", "bandwidth")).result)

    def files(self, function: str, *arguments: object) -> Any:
        return self.run(_call(HERE / "files.py", function, *arguments)).result

    def python(self, function: str, *arguments: object, kernels: Path | None = None) -> Outcome:
        """A function of `wheel_side`. `kernels` is the source for the simulator to interpret."""
        return self.with_wheel().on_card(self.python_call(function, *arguments), kernels)

    def python_call(self, function: str, *arguments: object) -> list[str]:
        return _call(HERE / "wheel_side.py", function, *arguments)

    def generate(
        self,
        artifact: Path,
        prompt: list[int],
        count: int,
        *flags: str,
        kernels: Path | None = None,
    ) -> Outcome:
        return self.on_card(self.generation(artifact, prompt, count, *flags), kernels)

    def generation(self, artifact: Path, prompt: list[int], count: int, *flags: str) -> list[str]:
        """The command for greedy tokens."""
        command = [self.aotload, "generate", str(artifact), "--json", "--temperature", "0", *flags]
        return [*command, "--prompt-ids", ",".join(map(str, prompt)), f"--max-new-tokens={count}"]

    def on_card(self, command: list[str], kernels: Path | None = None) -> Outcome:
        if not self.is_simulated:
            self._device_peak()
            return replace(self.run(command), device_bytes=self._device_peak())
        with tempfile.NamedTemporaryFile() as counts:
            options = ["--memory", str(self.card or 80 << 30), "--report", counts.name]
            options += ["--kernels", str(kernels or "skip"), "--python", sys.executable]
            options += ["--check-kernels", "yes"] * bool(kernels)
            outcome = self.run([*on_simulator(*options), *command])
            # A stand-in for the CPU never opens the simulator.
            seen = json.loads(counts.read() or '{"peak_bytes": [0]}')
            return replace(outcome, device_bytes=seen["peak_bytes"][0])

    def run(self, command: list[str]) -> Outcome:
        started, environment = time.monotonic(), os.environ | self.environment
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                process_group=0,
            )
            _groups.add(process.pid)
            limit = threading.Timer(self.deadline - started, _end, [process.pid])
            limit.daemon = True
            limit.start()
            _, process.returncode, usage = os.wait4(process.pid, 0)
            limit.cancel()
            _end(process.pid)
            seconds = time.monotonic() - started
            stdout.seek(0)
            stderr.seek(0)
            if process.returncode == 0:
                return Outcome(stdout.read(), seconds, usage.ru_maxrss * 1024)
            error = TimedOutError if time.monotonic() >= self.deadline else FailedError
            ending = f"ended with {os.waitstatus_to_exitcode(process.returncode)}"
            printed = stdout.read()[-1000:] + stderr.read()[-2000:]
            raise error(f"{' '.join(command)[-400:]} {ending}\n{printed}")

    def with_wheel(self) -> "Machine":
        return self.setting(PYTHONPATH=f"{self.wheel}{os.pathsep}{os.environ['PYTHONPATH']}")

    def _device_peak(self) -> int:
        """Since the last call."""
        holder = self.card
        if not isinstance(holder, subprocess.Popen) or not (holder.stdin and holder.stdout):
            return 0
        limit = threading.Timer(self.deadline - time.monotonic() + 5, holder.kill)
        limit.start()
        print(file=holder.stdin, flush=True)
        answer = holder.stdout.readline()
        limit.cancel()
        if not answer:
            raise FailedError("the process that holds the card has ended")
        return int(answer)


def _call(script: Path, function: str, *arguments: object) -> list[str]:
    return [sys.executable, str(script), function, json.dumps(arguments, default=str)]


def _end(group: int) -> None:
    """With any compilers that it has left behind."""
    _groups.discard(group)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def end_all() -> None:
    for group in list(_groups):
        _end(group)
