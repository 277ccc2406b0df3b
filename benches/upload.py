"""The pipeline to a simulated GPU whose copies cost nothing, beside a plain parallel read."""

from collections.abc import Iterator
from pathlib import Path

from commands import AOTLOAD, generate, on_simulator
from measured_files import llama_shape_for_cuda
from samples import Sample
from storage import evict, read_rate

CASES = [("warm", mode) for mode in ("auto", "mmap")]
CASES += [("cold", mode) for mode in ("auto", "read", "mmap")]


def samples(folder: Path, rounds: int) -> Iterator[Sample]:
    """The plain read goes through the page cache or past it, as the mode does."""
    artifact = llama_shape_for_cuda(folder, tenth=True)
    command = [*on_simulator("--bus", "free"), AOTLOAD]
    for cache, mode in CASES * rounds:
        prepare = evict if cache == "cold" else read_rate
        prepare(artifact)
        plain = read_rate(artifact, cold=cache == "cold", direct=(cache, mode) == ("cold", "auto"))
        prepare(artifact)
        gpu = generate(command, artifact, "1", 0, "--load-mode", mode)["load"]["gpu"]
        ours = gpu["upload_bytes"] / gpu["upload_seconds"]
        yield Sample(f"{cache}, {mode}", "GB/s", "a plain read", ours / 1e9, plain / 1e9)
