"""`aotload serve` beside llama.cpp's server, and what a schema costs it."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from commands import AOTLOAD, THREADS
from measured_files import gguf_of, package_of
from samples import Sample
from servers import Server, serving

CLIENTS, NEW_TOKENS = 8, 64
STORY = (
    "Once upon a time, in a small village at the foot of a high mountain, there lived an old "
    "baker who got up before the sun and"
)
# llama.cpp's defaults, for both.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
FIELDS = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
PEOPLE = {"type": "array", "items": PERSON | {"additionalProperties": False}, "minItems": 50}


def seconds(server: Server, seed: int, tokens: int, **fields: Any) -> float:
    """No two seeds' prompts start alike, so nothing is cached."""
    body = {"model": "a", "prompt": f"{seed}. {STORY}", "seed": seed, "max_tokens": tokens}
    started = time.perf_counter()
    answer = server.ask("/v1/completions", body | SAMPLING | (fields or {"ignore_eos": True}))
    assert answer["usage"]["completion_tokens"] == tokens
    return time.perf_counter() - started


def crowd(server: Server, turn: int) -> float:
    """Generated tokens a second, with the prompts' time."""
    seeds, started = range(turn * CLIENTS, (turn + 1) * CLIENTS), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda seed: seconds(server, seed, NEW_TOKENS), seeds))
    return CLIENTS * NEW_TOKENS / (time.perf_counter() - started)


def unload_from_router(router: Server, model: str) -> None:
    router.ask("/models/unload", {"model": model})
    while any(it["status"]["value"] != "unloaded" for it in router.ask("/models")["data"]):
        time.sleep(0.05)


def first_tokens(server: Server, unload: Callable[[Server, str], None]) -> list[float]:
    """In milliseconds, of a model that is unloaded and then loaded."""
    times = [1000 * seconds(server, seed, 1) for seed in (1, 2)]
    unload(server, "a")
    return times


def samples(folder: Path, rounds: int, llama_cpp: Path) -> Iterator[Sample]:
    package, gguf = package_of(folder, "smol", "int8"), gguf_of(folder, "smol", "int8", llama_cpp)
    aotload = (AOTLOAD, "serve", "--threads", THREADS, "--no-speculation")
    slots = ("--threads", THREADS, "--parallel", CLIENTS, "--ctx-size", 8192)
    llama = (llama_cpp / "build/bin/llama-server", *slots)
    with serving(*aotload, package) as ours, serving(*llama, "-m", gguf) as theirs:
        # The first turn warms both up, and is not counted.
        for own, other in [(crowd(ours, it), crowd(theirs, it)) for it in range(rounds + 1)][1:]:
            yield Sample("Eight clients at once", "tokens/s", "llama.cpp", own, other)
        for seed in range(1000, 1000 + rounds):
            bound = 256 / seconds(ours, seed, 256, json_schema=PEOPLE)
            free = 256 / seconds(ours, seed + rounds, 256)
            yield Sample("One client with a schema", "tokens/s", "no schema", bound, free)
    with tempfile.TemporaryDirectory() as links:
        for name in "ab":
            for file in (package, gguf):
                (Path(links) / name).with_suffix(file.suffix).symlink_to(file.resolve())
        with serving(*aotload, links) as ours, serving(*llama, "--models-dir", links) as router:
            for _ in range(rounds):
                sides = first_tokens(ours, Server.unload), first_tokens(router, unload_from_router)
                for state, own, other in zip(("an unloaded", "a loaded"), *sides, strict=True):
                    yield Sample(f"First token of {state} model", "ms", "llama.cpp", own, other)
