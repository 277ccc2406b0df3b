"""Language models beside torch's runner, llama.cpp and this machine's limits."""

import sys
from collections.abc import Iterator
from pathlib import Path

import measurements as measure
from aotload_export.repository import locate, read_json
from commands import AOTLOAD, SENTENCE, generate
from llama_config import plain_llama
from measurements import HERE, Row, Sample, make

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
LARGE = "8B"
STOCK = {
    "135M": ["bf16-static", "bf16-dynamic", "f32-dynamic", "int8-dynamic", "int4-dynamic"],
    "360M": ["bf16-static", "bf16-dynamic"],
}
NEW_TOKENS = 48
RATE = "tokens/s"


def make_files(folder: Path, size: str) -> None:
    if size == LARGE:
        return make(folder / "8b.so", sys.executable, HERE / "make_8b_shape.py")
    for kind in STOCK[size]:
        stock = [HERE / "make_stock.py", MODELS[size], *kind.split("-")]
        make(folder / f"{size}-{kind}.so", sys.executable, *stock)
    flags = ("--max-seq-length", "8192", "--python", sys.executable)
    make(folder / f"{size}-own.pt2", AOTLOAD, "export", MODELS[size], "-o", after=flags)
    converter = (HERE / "llama_cpp_side.py", "convert", MODELS[size])
    make(folder / f"{size}.gguf", sys.executable, *converter)


def stock_files(folder: Path, size: str) -> Iterator[Sample]:
    tokenizer = locate(MODELS[size], ["tokenizer.json"]) / "tokenizer.json"
    seconds = measure.seconds_to_first_token(folder / f"{size}-bf16-static.so", tokenizer)
    yield (
        Row(f"{size} stock bf16 static, start to first token", "s", "torch"),
        seconds[0],
        seconds[1],
    )
    for kind in STOCK[size]:
        prompt, label = (
            128 if kind.endswith("dynamic") else 8,
            f"{size} stock {kind.replace('-', ' ')}",
        )
        ours, torchs = measure.rates(
            folder / f"{size}-{kind}.so", prompt, NEW_TOKENS, with_torch=True
        )
        yield Row(f"{label}, decode", RATE, "torch"), ours["decode"], torchs["decode"]
        if kind.endswith("dynamic"):
            yield (
                Row(f"{label}, prefill of {prompt}", RATE, "torch"),
                ours["prefill"],
                torchs["prefill"],
            )


def own_export(folder: Path, size: str) -> Iterator[Sample]:
    artifact, weights = folder / f"{size}-own.pt2", folder / f"{size}.gguf"
    config = plain_llama(read_json(locate(MODELS[size], ["config.json"]) / "config.json"))
    widths = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.hidden_dim
    weight_bytes = 2 * config.dim * (config.layers * widths + config.vocab_size)
    for prompt in (128, 1000):
        (ours,) = measure.rates(artifact, prompt, NEW_TOKENS)
        theirs = measure.llama_cpp_rates(weights, prompt, NEW_TOKENS)
        prefill, decode = (
            f"{size} our export, {it} {prompt}" for it in ("prefill of", "decode after")
        )
        yield Row(prefill, RATE, "llama.cpp"), ours["prefill"], theirs["prefill"]
        yield Row(decode, RATE, "llama.cpp"), ours["decode"], theirs["decode"]
        if prompt == 128:
            yield (
                Row(decode, RATE, "memory bandwidth"),
                ours["decode"],
                measure.bandwidth() / weight_bytes,
            )
    # Both sides must have been running the same model.
    ids = ",".join(map(str, SENTENCE))
    if generate([AOTLOAD], artifact, ids, 1, "--temperature", "0")["tokens"] != [theirs["answer"]]:
        sys.exit(f"aotload and llama.cpp continue {size}'s prompt differently")


def under_load(folder: Path, size: str) -> Iterator[Sample]:
    for name, label in (("bf16-static.so", "stock bf16 static"), ("own.pt2", "our export")):
        (quiet,) = measure.rates(folder / f"{size}-{name}", 8, NEW_TOKENS)
        with measure.busy_machine():
            (busy,) = measure.rates(folder / f"{size}-{name}", 8, NEW_TOKENS)
        row = Row(f"{size} {label}, decode on a busy machine", RATE, "quiet")
        yield row, busy["decode"], quiet["decode"]


def large_file(folder: Path, size: str) -> Iterator[Sample]:
    seconds = measure.cold_start(folder / "8b.so")
    yield Row(f"{size}, cold start to first token", "s", "plain read"), seconds[0], seconds[1]
    ours, torchs = measure.rates(folder / "8b.so", 2, 6, with_torch=True)
    yield Row(f"{size} stock bf16 dynamic, decode", RATE, "torch"), ours["decode"], torchs["decode"]


def samples(folder: Path, size: str, rounds: int, *, only_torch: bool) -> Iterator[Sample]:
    parts = [stock_files] if only_torch else [stock_files, own_export, under_load]
    for number in range(rounds):
        print(f"{size}, round {number + 1}", file=sys.stderr)
        for part in [large_file] if size == LARGE else parts:
            yield from part(folder, size)
