"""Measures aotload beside torch's runner, llama.cpp and this machine's limits, and prints a table.

Each round takes every measurement once, with the two sides of a ratio one after the other.
"""

import argparse
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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


class Target(NamedTuple):
    """aotload should lead `peer` by this ratio. A `what` that ends in ", s" is a time."""

    what: str
    peer: str
    least_lead: float


#: With aotload's figure, and the peer's.
Sample = tuple[Target, float, float]


def make_files(folder: Path, size: str) -> None:
    def make(name: str, *command: object, after: tuple[str, ...] = ()) -> None:
        if not (folder / name).exists():
            parts = [str(part) for part in (*command, folder / name, *after)]
            subprocess.run(parts, stdout=sys.stderr, check=True)

    if size == LARGE:
        return make("8b.so", sys.executable, HERE / "make_8b_shape.py")
    for kind in STOCK[size]:
        stock = [HERE / "make_stock.py", MODELS[size], *kind.split("-")]
        make(f"{size}-{kind}.so", sys.executable, *stock)
    flags = ("--max-seq-length", "8192", "--python", sys.executable)
    make(f"{size}-own.pt2", AOTLOAD, "export", MODELS[size], "-o", after=flags)
    make(f"{size}.gguf", sys.executable, HERE / "llama_cpp_side.py", "convert", MODELS[size])


def stock_files(folder: Path, size: str) -> Iterator[Sample]:
    tokenizer = locate(MODELS[size], ["tokenizer.json"]) / "tokenizer.json"
    seconds = measure.seconds_to_first_token(folder / f"{size}-bf16-static.so", tokenizer)
    yield Target("start to first token, s", "torch", 25), seconds[0], seconds[1]
    for kind in STOCK[size]:
        artifact, is_dynamic = folder / f"{size}-{kind}.so", kind.endswith("dynamic")
        label = f"stock {kind.replace('-', ' ')}"
        for prompt in (128, 512) if is_dynamic else (8,):
            new_tokens = 1 if prompt == 512 else NEW_TOKENS
            ours, torchs = measure.rates(artifact, prompt, new_tokens, with_torch=True)
            if "decode" in ours:
                lead = {"bf16-static": 1.25, "bf16-dynamic": 1.1}.get(kind, 1)
                yield Target(f"decode, {label}", "torch", lead), ours["decode"], torchs["decode"]
            if is_dynamic:
                lead = 5 if kind.startswith("bf16") else 0.9
                target = Target(f"prefill of {prompt}, {label}", "torch", lead)
                yield target, ours["prefill"], torchs["prefill"]


def own_export(folder: Path, size: str) -> Iterator[Sample]:
    artifact, weights = folder / f"{size}-own.pt2", folder / f"{size}.gguf"
    config = parse_config(read_json(locate(MODELS[size], ["config.json"]) / "config.json"))
    widths = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.hidden_dim
    in_layers, in_logits = config.layers * config.dim * widths, config.dim * config.vocab_size
    for position in (100, 1000):
        what, prompt = f"decode at {position}, our export", position - NEW_TOKENS // 2
        peaks = measure.peaks()
        (ours,) = measure.rates(artifact, prompt, NEW_TOKENS)
        theirs = measure.llama_cpp_rates(weights, prompt, NEW_TOKENS)
        yield Target(what, "llama.cpp", 1), ours["decode"], theirs["decode"]
        if position == 100:
            most = peaks["bytes_per_second"] / (2 * (in_layers + in_logits))
            yield Target(what, "memory bandwidth", 0.85), ours["decode"], most
    for prompt in (128, 512):
        what = f"prefill of {prompt}, our export"
        peaks = measure.peaks()
        (ours,) = measure.rates(artifact, prompt, 1)
        theirs = measure.llama_cpp_rates(weights, prompt, 1)
        yield Target(what, "llama.cpp", 1), ours["prefill"], theirs["prefill"]
        attention = config.layers * config.heads * config.head_dim * (prompt + 1)
        most = peaks["multiply_adds_per_second"] / (in_layers + attention + in_logits / prompt)
        yield Target(what, "FMA peak", 0.6), ours["prefill"], most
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
        target = Target(f"decode on a busy machine, {label}", "quiet", 0.35)
        yield target, busy["decode"], quiet["decode"]


def large_file(folder: Path, _size: str) -> Iterator[Sample]:
    seconds = measure.cold_start(folder / "8b.so")
    yield Target("cold start to first token, s", "plain read", 1 / 1.15), seconds[0], seconds[1]
    ours, torchs = measure.rates(folder / "8b.so", 2, 6, with_torch=True)
    yield Target("decode, stock bf16 dynamic", "torch", 1.1), ours["decode"], torchs["decode"]


def median_text(values: Iterable[float]) -> str:
    """To three digits. Formatting twice turns 1.23e+03 into 1230."""
    rounded = float(f"{statistics.median(values):.3g}")
    return f"{rounded:g}"


def print_row(size: str, target: Target, pairs: list[tuple[float, float]]) -> None:
    what, peer, least_lead = target
    leads = [theirs / ours if what.endswith(", s") else ours / theirs for ours, theirs in pairs]
    own_median, peers_median = (median_text(side) for side in zip(*pairs, strict=True))
    missed = ", **missed**" if statistics.median(leads) < least_lead else ""
    cells = [size, what, own_median, f"{peer} {peers_median}", spread(leads, 2)]
    print("|", " | ".join([*cells, f"{least_lead:.3g}{missed}"]), "|")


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
                for target, ours, theirs in part(arguments.folder, size):
                    samples[size, target].append((ours, theirs))
    for name, unit in (("bytes", "GB/s from memory"), ("multiply_adds", "G multiply-adds/s")):
        print(spread([it[f"{name}_per_second"] / 1e9 for it in peaks], 1), unit)
    print("\n| Model | Tokens/s, or seconds | aotload | Beside | Lead (range) | Target |")
    print("|---" * 6 + "|")
    for (size, target), pairs in samples.items():
        print_row(size, target, pairs)


if __name__ == "__main__":
    main()
