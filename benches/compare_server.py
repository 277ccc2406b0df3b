"""`aotload serve` beside llama.cpp's server: eight clients at once, and a model's first request."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from commands import AOTLOAD, spread
from servers import Server, serving

CLIENTS, NEW_TOKENS = 8, 64
STORY = (
    "Once upon a time, in a small village at the foot of a high mountain, there lived an old "
    "baker who got up before the sun and"
)
THREADS = len(os.sched_getaffinity(0))
# llama.cpp's defaults, for both.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def complete(server: Server, seed: int) -> str:
    """No two seeds' prompts start alike, so nothing is cached."""
    prompt = f"{seed}. {STORY}"
    body = {"prompt": prompt, "seed": seed, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    answer = server.ask("/v1/completions", body | SAMPLING)
    assert answer["usage"]["completion_tokens"] == NEW_TOKENS
    return str(answer["choices"][0]["text"])


def crowd(server: Server, turn: int) -> tuple[float, list[str]]:
    """Generated tokens a second, with the prompts' time, and the answers."""
    seeds, started = range(turn * CLIENTS, (turn + 1) * CLIENTS), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        texts = list(clients.map(lambda seed: complete(server, seed), seeds))
    return CLIENTS * NEW_TOKENS / (time.perf_counter() - started), texts


def eight_clients(ours: Server, theirs: Server, rounds: int) -> bool:
    """Whether each of aotload's answers is the one that it gives alone."""
    # The first turn warms both up, and is not counted.
    turns = [[crowd(it, turn) for it in (ours, theirs)] for turn in range(rounds + 1)]
    own, other = ([turn[side][0] for turn in turns[1:]] for side in (0, 1))
    ratios = [a / b for a, b in zip(own, other, strict=True)]
    print(f"| Eight clients, tokens/s | {spread(own, 0)} | {spread(other, 0)} |")
    print(f"| Their ratio | {spread(ratios, 2)} | |")
    same = [
        sum(complete(server, seed) == text for seed, text in enumerate(turns[0][side][1]))
        for side, server in enumerate((ours, theirs))
    ]
    print(f"| Answers that are the same as alone, of {CLIENTS} | {same[0]} | {same[1]} |")
    return same[0] == CLIENTS


def first_token(server: Server, number: int) -> float:
    """In milliseconds. The answer has one token."""
    # A system prompt of its own leaves no page to reuse.
    texts = {"system": f"{number}. Be brief.", "user": "What is the capital of France?"}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    body = {"model": "a", "messages": messages, "max_tokens": 1, "cache_prompt": False}
    started = time.perf_counter()
    server.ask("/v1/chat/completions", body)
    return 1000 * (time.perf_counter() - started)


def unload_from_router(router: Server, model: str) -> None:
    router.ask("/models/unload", {"model": model})
    states: list[Any] = ["loaded"]
    while set(states) != {"unloaded"}:
        time.sleep(0.05)
        states = [it["status"]["value"] for it in router.ask("/models")["data"]]


def first_tokens(ours: Server, router: Server, rounds: int) -> None:
    def turn(server: Server, unload: Callable[[Server, str], None]) -> tuple[float, float]:
        unloaded = first_token(server, 1)
        loaded = statistics.median(first_token(server, number) for number in (2, 3, 4))
        unload(server, "a")
        return unloaded, loaded

    turns = [
        (turn(ours, Server.unload), turn(router, unload_from_router)) for _ in range(rounds + 1)
    ]
    rows: dict[str, Callable[[float, float], float]] = {
        "First token of an unloaded model, ms": lambda unloaded, _: unloaded,
        "First token of a loaded model, ms": lambda _, loaded: loaded,
        "Their difference, ms": lambda unloaded, loaded: unloaded - loaded,
    }
    for label, figure in rows.items():
        own, other = (spread([figure(*it[side]) for it in turns[1:]], 0) for side in (0, 1))
        print(f"| {label} | {own} | {other} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="of format 2")
    parser.add_argument("gguf", type=Path, help="the same model, in the same width")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--aotload", default=AOTLOAD)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    aotload = (given.aotload, "serve", "--threads", THREADS)
    llama = (given.llama_server, "--threads", THREADS, "--parallel", CLIENTS, "--ctx-size", 8192)
    print("| | aotload | llama.cpp |\n|---|---|---|")
    with serving(*aotload, given.package) as ours, serving(*llama, "-m", given.gguf) as theirs:
        are_same = eight_clients(ours, theirs, given.rounds)
    with tempfile.TemporaryDirectory() as folder:
        for name in "ab":
            for file in (given.package, given.gguf):
                (Path(folder) / name).with_suffix(file.suffix).symlink_to(file.resolve())
        with serving(*aotload, folder) as ours, serving(*llama, "--models-dir", folder) as router:
            first_tokens(ours, router, given.rounds)
    return int(not are_same)


if __name__ == "__main__":
    sys.exit(main())
