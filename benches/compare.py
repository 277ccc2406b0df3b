"""Measures aotload beside torch's runner, llama.cpp and this machine's limits, and prints a table.

Each round takes every measurement once, with the two sides of a ratio one after the other.
"""

import argparse
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import measurements as measure
from aotload_export.checkpoint import locate, read_json
from aotload_export.config import parse_config
from commands import AOTLOAD, SENTENCE, generate, spread
from measurements import HERE

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
LARGE = "8B"
STOCK = {
    "135M": ["bf16-static", "bf16-dynamic", "f32-dynamic", "int8-static", "int4-static"],
    "360M": ["bf16-static", "bf16-dynamic"],
}
NEW_TOKENS = 48

#: What is measured, what it is compared with, the least ratio that is wanted, and both figures.
Sample = tuple[str, str, float, float, float]


def make_files(folder: Path, size: str) -> None:
    def make(name: str, *command: object, after: tuple[str, ...] = ()) -> None:
        if not (folder / name).exists():
            parts = [str(part) for part in (*command, folder / name, *after)]
            subprocess.run(parts, stdout=sys.stderr, check=True)

    if size == LARGE:
        return make("8b.so", sys.executable, HERE / "make_8b_shape.py")
    for kind in STOCK[size]:
        make(
            f"{size}-{kind}.so",
            sys.executable,
            HERE / "make_stock.py",
            MODELS[size],
            *kind.split("-"),
        )
    flags = ("--max-seq-length", "8192", "--python", sys.executable)
    make(f"{size}-own.pt2", AOTLOAD, "export", MODELS[size], "-o", after=flags)
    make(f"{size}.gguf", sys.executable, HERE / "llama_cpp_side.py", "convert", MODELS[size])


def stock_files(folder: Path, size: str) -> Iterator[Sample]:
    tokenizer = locate(MODELS[size], ["tokenizer.json"]) / "tokenizer.json"
    seconds = measure.seconds_to_first_token(folder / f"{size}-bf16-static.so", tokenizer)
    yield "start to first token, s", "torch", 25, seconds[0], seconds[1]
    for kind in STOCK[size]:
        artifact, is_dynamic = folder / f"{size}-{kind}.so", kind.endswith("dynamic")
        label = f"stock {kind.replace('-', ' ')}"
        for prompt in (128, 512) if is_dynamic else (8,):
            ours, torchs = measure.rates(
                artifact, prompt, 1 if prompt == 512 else NEW_TOKENS, with_torch=True
            )
            if "decode" in ours:
                target = {"bf16-static": 1.25, "bf16-dynamic": 1.1}.get(kind, 1)
                yield f"decode, {label}", "torch", target, ours["decode"], torchs["decode"]
            if is_dynamic:
                target = 5 if kind.startswith("bf16") else 0.9
                yield (
                    f"prefill of {prompt}, {label}",
                    "torch",
                    target,
                    ours["prefill"],
                    torchs["prefill"],
                )


def own_export(folder: Path, size: str) -> Iterator[Sample]:
    artifact, weights = folder / f"{size}-own.pt2", folder / f"{size}.gguf"
    config = parse_config(read_json(locate(MODELS[size], ["config.json"]) / "config.json"))
    widths = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.hidden_dim
    in_layers, in_logits = config.layers * config.dim * widths, config.dim * config.vocab_size
    for position in (100, 1000):
        prompt, peaks = position - NEW_TOKENS // 2, measure.peaks()
        (ours,) = measure.rates(artifact, prompt, NEW_TOKENS)
        theirs, what = (
            measure.llama_cpp_rates(weights, prompt, NEW_TOKENS),
            f"decode at {position}, our export",
        )
        yield what, "llama.cpp", 1, ours["decode"], theirs["decode"]
        if position == 100:
            most = peaks["bytes_per_second"] / (2 * (in_layers + in_logits))
            yield what, "memory bandwidth", 0.85, ours["decode"], most
    for prompt in (128, 512):
        peaks, (ours,) = measure.peaks(), measure.rates(artifact, prompt, 1)
        theirs, what = (
            measure.llama_cpp_rates(weights, prompt, 1),
            f"prefill of {prompt}, our export",
        )
        yield what, "llama.cpp", 1, ours["prefill"], theirs["prefill"]
        attention = config.layers * config.heads * config.head_dim * (prompt + 1)
        most = peaks["multiply_adds_per_second"] / (in_layers + attention + in_logits / prompt)
        yield what, "FMA peak", 0.6, ours["prefill"], most
    # Both sides must have been running the same model.
    ids = ",".join(map(str, SENTENCE))
    if generate([AOTLOAD], artifact, ids, 1, "--temperature", "0")["tokens"] != [theirs["answer"]]:
        sys.exit(f"aotload and llama.cpp continue {size}'s prompt differently")


def under_load(folder: Path, size: str) -> Iterator[Sample]:
    for name, label in (
        (f"{size}-bf16-static.so", "stock bf16 static"),
        (f"{size}-own.pt2", "our export"),
    ):
        (quiet,) = measure.rates(folder / name, 8, NEW_TOKENS)
        with measure.busy_machine():
            (busy,) = measure.rates(folder / name, 8, NEW_TOKENS)
        yield f"decode on a busy machine, {label}", "quiet", 0.35, busy["decode"], quiet["decode"]


def large_file(folder: Path, _size: str) -> Iterator[Sample]:
    seconds = measure.cold_start(folder / "8b.so")
    yield "cold start to first token, s", "plain read", 1 / 1.15, seconds[0], seconds[1]
    ours, torchs = measure.rates(folder / "8b.so", 2, 6, with_torch=True)
    yield "decode, stock bf16 dynamic", "torch", 1.1, ours["decode"], torchs["decode"]


def print_row(key: tuple[str, str, str, float], pairs: list[tuple[float, float]]) -> None:
    size, what, peer, target = key
    ratios = [b / a if what.endswith(", s") else a / b for a, b in pairs]
    medians = [f"{statistics.median(side):.3g}" for side in zip(*pairs, strict=True)]
    verdict = f"{target:.3g}" + (", **missed**" if statistics.median(ratios) < target else "")
    cells = [
        size,
        what,
        f"{float(medians[0]):g}",
        f"{peer} {float(medians[1]):g}",
        spread(ratios, 2),
        verdict,
    ]
    print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the exports, which are reused and kept")
    parser.add_argument("--models", nargs="+", choices=[*MODELS, LARGE], default=[*MODELS, LARGE])
    parser.add_argument("--rounds", type=int, default=3, help="how often each figure is measured")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for size in arguments.models:
        make_files(arguments.folder, size)

    samples, peaks = defaultdict(list), []
    for size in arguments.models:
        for number in range(arguments.rounds):
            print(f"{size}, round {number + 1}", file=sys.stderr)
            peaks.append(measure.peaks())
            for part in [large_file] if size == LARGE else [stock_files, own_export, under_load]:
                for what, peer, target, ours, theirs in part(arguments.folder, size):
                    samples[size, what, peer, target].append((ours, theirs))
    for name, unit in (("bytes", "GB/s from memory"), ("multiply_adds", "G multiply-adds/s")):
        print(spread([it[f"{name}_per_second"] / 1e9 for it in peaks], 1), unit)
    print("\n| Model | Tokens/s, or seconds | aotload | Beside | Lead (range) | Target |")
    print("|---" * 6 + "|")
    for key, pairs in samples.items():
        print_row(key, pairs)


if __name__ == "__main__":
    main()
