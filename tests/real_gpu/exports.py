"""The artifacts that the card makes. Their exports run side by side, from the start."""

import os
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from machine import Machine
from report import Check, FailedError, Findings, SkippedError

#: Each with its recipe, and the backend that must run it.
SMALL = {
    "f32-static.so": ("cuda-f32-static", "native"),
    "bf16.pt2": ("cuda-bf16", "native"),
    "bert.pt2": ("cuda-bert", "native"),
    "default-attention.pt2": ("cuda-default-attention", "libtorch"),
}
SMALL_SECONDS, LARGE_SECONDS = 300, 540


class Exports:
    def __init__(self, machine: Machine, slowness: float, archive: Path) -> None:
        """`archive` is where the small artifacts are kept, without its `.tar.gz`."""
        self.machine, self.slowness, self.archive = machine, slowness, archive
        self.small_folder = machine.folder / "small"
        self.by_torch = machine.folder / "by-torch.pt2"
        self.streamed = machine.folder / "streamed.pt2"
        self.pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self.running: dict[Path, Future[Findings]] = {}

    def start_large(self) -> None:
        self._start(self.by_torch, LARGE_SECONDS, self._large_job(self.by_torch))

    def start_small(self) -> None:
        self.small_folder.mkdir(exist_ok=True)
        for name, (recipe, _) in SMALL.items():
            artifact = self.small_folder / name
            self._start(artifact, SMALL_SECONDS, ["export_small", recipe, artifact])

    def await_torchs_writer(self, _: Machine) -> Findings:
        self._await_all()
        return self.running[self.by_torch].result()

    def stream_instead(self, machine: Machine) -> Findings:
        if self.by_torch.exists():
            raise SkippedError("torch's writer has made it")
        return self._export(machine, self.streamed, self._large_job(self.streamed))

    def _await_all(self) -> None:
        """Until then they use the card and the cores, which would spoil a measurement."""
        wait(self.running.values())

    def large(self) -> Path:
        for artifact in (self.by_torch, self.streamed):
            if artifact.exists():
                return artifact
        raise FailedError("the large artifact was not made")

    def small(self, name: str) -> Path:
        self._await_all()
        shutil.make_archive(str(self.archive), "gztar", self.small_folder)
        self.running[self.small_folder / name].result()
        return self.small_folder / name

    def _large_job(self, artifact: Path) -> list[object]:
        return ["export_large", artifact, self.machine.is_simulated, artifact == self.by_torch]

    def _start(self, artifact: Path, seconds: float, job: list[object]) -> None:
        self.running[artifact] = self.pool.submit(
            lambda: self._export(self.machine.within(seconds * self.slowness), artifact, job)
        )

    def _export(self, machine: Machine, artifact: Path, job: list[object]) -> Findings:
        is_small, figures = artifact.parent == self.small_folder, {}
        last_file = artifact.with_suffix(".kernels.json") if is_small else artifact
        if not last_file.exists():
            # Inductor's cache keeps a whole copy of the artifact, for which the disk has no room.
            with tempfile.TemporaryDirectory(dir=machine.folder) as scratch:
                machine = machine.setting(TORCHINDUCTOR_CACHE_DIR=scratch, TMPDIR=scratch)
                if is_small:
                    machine = machine.setting(TORCHINDUCTOR_COMPILE_THREADS="1")
                outcome = machine.torch(str(job[0]), *job[1:])
            figures = {"export_seconds": outcome.seconds, "host_peak_bytes": outcome.host_bytes}
        size = artifact.stat().st_size
        return Findings([Check(f"{artifact.name} has {size:,} bytes", size > 0)], figures)
