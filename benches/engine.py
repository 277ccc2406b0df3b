"""aotload's own packages beside llama.cpp's files of the same width, and beside AVX2 alone."""

import json
from collections.abc import Iterator
from pathlib import Path

from commands import AOTLOAD, PEAKS, THREADS, generate, json_of, output_of
from measured_files import WIDTHS, smol_gguf, smol_package
from samples import Sample

PROMPT, NEW_TOKENS = 128, 32
#: By the number of sequences and the phase.
WORK = {(1, "prefill"): "prefill", (1, "decode"): "decode", (8, "decode"): "decode of 8 together"}
Rates = dict[tuple[int, str], float]


def our_rates(file: Path, *settings: str, sequences: str = "1,8") -> Rates:
    sizes = [
        "--prompt-tokens",
        PROMPT,
        "--max-new-tokens",
        NEW_TOKENS + 1,
        "--sequences",
        sequences,
    ]
    flags = ["--threads", THREADS, "--samples", 1, "--no-speculation", "--json"]
    return {
        (row["sequences"], phase): row["metrics"][f"{phase}_tokens_per_second"]["median"]
        for row in json_of("env", *settings, AOTLOAD, "bench", file, *sizes, *flags)["results"]
        for phase in ("prefill", "decode")
    }


def their_rates(llama_cpp: Path, file: Path) -> Rates:
    context = (PROMPT + NEW_TOKENS + 256) * 8
    sizes = ["-c", context, "-npp", PROMPT, "-ntg", NEW_TOKENS, "-npl", "1,8"]
    flags = ["-t", THREADS, "-tb", THREADS, "--output-format", "jsonl"]
    lines = output_of(llama_cpp / "build/bin/llama-batched-bench", "-m", file, *sizes, *flags)
    rows = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
    phases = {"prefill": "speed_pp", "decode": "speed_tg"}
    return {(row["pl"], phase): row[key] for row in rows for phase, key in phases.items()}


def samples(folder: Path, rounds: int, llama_cpp: Path) -> Iterator[Sample]:
    for width in WIDTHS:
        package, gguf = smol_package(folder, width), smol_gguf(folder, width, llama_cpp)
        for _ in range(rounds):
            peers = {"llama.cpp": their_rates(llama_cpp, gguf)}
            ours = our_rates(package)
            peers["held to AVX2"] = our_rates(package, "AOTLOAD_MAX_ISA=avx2")
            for peer, theirs in peers.items():
                for case, work in WORK.items():
                    yield Sample(f"{width}, {work}", "tokens/s", peer, ours[case], theirs[case])
            run = generate([AOTLOAD], package, "1", PROMPT, "--ignore-eos")["run"]
            read, most = run["decode_bytes_per_second"], json_of(PEAKS, "memory")
            yield Sample(f"{width}, decode", "GB/s", "the memory", read / 1e9, most / 1e9)
