"""Packages of format 2 beside llama.cpp's files of the same width, as a Markdown table."""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from commands import AOTLOAD, json_of, output_of

#: Our `--quantize`, and llama.cpp's name for that width.
WIDTHS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
THREADS = str(len(os.sched_getaffinity(0)))
#: Tokens a second, by the number of sequences and the phase.
Rates = dict[tuple[int, str], float]


def make_files(folder: Path, llama_cpp: Path, size: str, width: str) -> tuple[Path, Path]:
    model = f"HuggingFaceTB/SmolLM2-{size.upper()}-Instruct"
    ours, theirs = (folder / f"{size}-{width}.{it}" for it in ("pt2", "gguf"))
    if not ours.exists():
        flags = [] if width == "bf16" else ["--quantize", width]
        output_of(AOTLOAD, "export", model, "--format", "2", "-o", ours, *flags)
    if not theirs.exists() and width == "bf16":
        checkpoint = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        converter = (sys.executable, llama_cpp / "convert_hf_to_gguf.py")
        output_of(*converter, checkpoint, "--outtype", "bf16", "--outfile", theirs)
    elif not theirs.exists():
        _, whole = make_files(folder, llama_cpp, size, "bf16")
        output_of(llama_cpp / "build/bin/llama-quantize", whole, theirs, WIDTHS[width])
    return ours, theirs


def our_rates(file: Path, prompt: int, new: int, sequences: str) -> Rates:
    sizes = ["--prompt-tokens", str(prompt), "--max-new-tokens", str(new + 1)]
    flags = ["--sequences", sequences, "--threads", THREADS, "--samples", "1", "--json"]
    return {
        (row["sequences"], phase): row["metrics"][f"{phase}_tokens_per_second"]["median"]
        for row in json_of(AOTLOAD, "bench", file, *sizes, *flags)["results"]
        for phase in ("prefill", "decode")
    }


def their_rates(llama_cpp: Path, file: Path, prompt: int, new: int, sequences: str) -> Rates:
    context = (prompt + new + 256) * max(map(int, sequences.split(",")))
    sizes = ["-c", str(context), "-npp", str(prompt), "-ntg", str(new), "-npl", sequences]
    flags = ["-t", THREADS, "-tb", THREADS, "--output-format", "jsonl"]
    lines = output_of(llama_cpp / "build/bin/llama-batched-bench", "-m", file, *sizes, *flags)
    rows = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
    phases = {"prefill": "speed_pp", "decode": "speed_tg"}
    return {(row["pl"], phase): row[key] for row in rows for phase, key in phases.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models' files, which are kept")
    parser.add_argument("llama_cpp", type=Path, help="its source, with its programs in build/bin")
    parser.add_argument("--sizes", nargs="+", default=["135m", "360m"])
    parser.add_argument("--widths", nargs="+", default=list(WIDTHS), choices=list(WIDTHS))
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--sequences", default="1,8")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    job = (given.prompt_tokens, given.new_tokens, given.sequences)
    print("| Model | Sequences | Phase | aotload | llama.cpp | Ratio |\n|---|---|---|---|---|---|")
    for size, width in ((size, width) for size in given.sizes for width in given.widths):
        ours, theirs = make_files(given.folder, given.llama_cpp, size, width)
        samples = defaultdict(list)
        for _ in range(given.rounds):
            own, other = our_rates(ours, *job), their_rates(given.llama_cpp, theirs, *job)
            for case in own:
                samples[case].append((own[case], other[case]))
        for (sequences, phase), pairs in samples.items():
            a, b = (statistics.median(side) for side in zip(*pairs, strict=True))
            cells = f"{size} {width} | {sequences} | {phase} | {a:.1f} | {b:.1f} | {a / b:.2f}"
            print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
