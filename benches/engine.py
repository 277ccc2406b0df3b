"""aotload's own packages beside llama.cpp and ik_llama.cpp with the same widths."""

import json
from collections.abc import Iterator
from pathlib import Path

from commands import AOTLOAD, PEAKS, THREADS, generate, json_of, output_of
from measured_files import RANDOM_8B, WIDTHS, gguf_of, package_of
from samples import Sample

PROMPT, NEW_TOKENS = 128, 32
MODELS = [("smol", it) for it in WIDTHS] + [("granite", "int8"), ("granite-4", "int8")]
MODELS += [(RANDOM_8B, "int4")]
#: A program's source, and the file for it.
Peer = tuple[Path, Path]


def our_rates(file: Path, sequences: int = 1) -> dict[str, float]:
    sizes = ["--prompt-tokens", PROMPT, "--max-new-tokens", NEW_TOKENS + 1]
    flags = ["--sequences", sequences, "--threads", THREADS, "--samples", 1, "--no-speculation"]
    (row,) = json_of(AOTLOAD, "bench", file, *sizes, *flags, "--json")["results"]
    return {it: row["metrics"][f"{it}_tokens_per_second"]["median"] for it in ("prefill", "decode")}


def their_rates(source: Path, file: Path, *settings: str) -> dict[str, float]:
    """The best under any of the settings."""
    sizes = ["-p", PROMPT, "-n", NEW_TOKENS, "-t", THREADS, "-r", 1, "-o", "json"]
    command = (source / "build/bin/llama-bench", "-m", file, *sizes)
    rows = [row for it in settings for row in json_of(*command, *it.split())]
    counts = {"prefill": "n_prompt", "decode": "n_gen"}
    return {phase: max(it["avg_ts"] for it in rows if it[key]) for phase, key in counts.items()}


def their_rate_for_eight(llama_cpp: Path, file: Path) -> float:
    sizes = ["-c", (PROMPT + NEW_TOKENS + 256) * 8, "-npp", PROMPT, "-ntg", NEW_TOKENS, "-npl", 8]
    flags = ["-t", THREADS, "-tb", THREADS, "--output-format", "jsonl"]
    lines = output_of(llama_cpp / "build/bin/llama-batched-bench", "-m", file, *sizes, *flags)
    return float(next(json.loads(it) for it in lines.splitlines() if it[:1] == "{")["speed_tg"])


def beside_peers(name: str, package: Path, mainline: Peer, ik: Peer) -> Iterator[Sample]:
    peers = {"llama.cpp": their_rates(*mainline, "")}
    peers["ik_llama.cpp"] = their_rates(*ik, "-rtr 0", "-rtr 1")
    ours = our_rates(package)
    for peer, theirs in peers.items():
        for phase, rate in theirs.items():
            yield Sample(f"{name}, {phase}", "tokens/s", peer, ours[phase], rate)


def samples(folder: Path, rounds: int, llama_cpp: Path, ik_llama_cpp: Path) -> Iterator[Sample]:
    for model, width in MODELS:
        package, gguf = package_of(folder, model, width), gguf_of(folder, model, width, llama_cpp)
        name = f"{model} in {width}"
        # Each turn of the largest takes minutes.
        for _ in range(1 if model == RANDOM_8B else rounds):
            yield from beside_peers(name, package, (llama_cpp, gguf), (ik_llama_cpp, gguf))
            run = generate([AOTLOAD], package, "1", NEW_TOKENS * 2, "--ignore-eos")["run"]
            read, most = run["decode_bytes_per_second"], json_of(PEAKS, "memory")
            yield Sample(f"{name}, decode", "GB/s", "the memory", read / 1e9, most / 1e9)
            if (model, width) == ("smol", "int8"):
                rates = our_rates(package, 8)["decode"], their_rate_for_eight(llama_cpp, gguf)
                yield Sample(f"{name}, decode of 8 together", "tokens/s", "llama.cpp", *rates)
