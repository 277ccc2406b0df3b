"""Greedy generation with torch's own runner: the peer in compare.py.

It streams text to stdout and its decoding rate to stderr, as `aotload generate` does.
"""

import argparse
import sys
import time
from typing import Any

import torch
from tokenizers import Tokenizer


def load(artifact: str) -> Any:
    """The C++ runners themselves: their Python wrappers would add seconds of imports."""
    runners: Any = torch._C._aoti
    if artifact.endswith(".pt2"):
        return runners.AOTIModelPackageLoader(artifact, "model", False, 1, -1)
    return runners.AOTIModelContainerRunnerCpu(artifact, 1)


def feed(runner: Any, tokens: list[int], position: int) -> int:
    """The likeliest token after these. A static export takes one a call."""
    while True:
        positions = torch.arange(position, position + len(tokens), dtype=torch.int32)
        (logits,) = runner.run([torch.tensor([tokens], dtype=torch.int32), positions])
        taken = logits.shape[1]
        if taken == len(tokens):
            return int(logits[0, -1].argmax())
        tokens, position = tokens[taken:], position + taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("--tokenizer-path", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    arguments = parser.parse_args()

    runner = load(arguments.artifact)
    tokenizer = Tokenizer.from_file(arguments.tokenizer_path)
    unseen, position, times = tokenizer.encode(arguments.prompt).ids, 0, []
    for _ in range(arguments.max_new_tokens):
        started = time.perf_counter()
        unseen, position = [feed(runner, unseen, position)], position + len(unseen)
        times.append(time.perf_counter() - started)
        print(tokenizer.decode(unseen), end="", flush=True)
    print(f"decode {(len(times) - 1) / sum(times[1:]):.2f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    main()
