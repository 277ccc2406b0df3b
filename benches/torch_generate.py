"""Greedy generation with torch's own runner: the peer in compare.py.

It streams text to stdout and its decoding rate to stderr, as `aotload generate` does.
"""

import argparse
import sys

from tokenizers import Tokenizer

from torch_runner import Runner, decode_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("--tokenizer-path", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    arguments = parser.parse_args()

    runner = Runner(arguments.artifact)
    tokenizer = Tokenizer.from_file(arguments.tokenizer_path)
    prompt, times = tokenizer.encode(arguments.prompt).ids, []
    for token, seconds in runner.greedy(prompt, arguments.max_new_tokens):
        times.append(seconds)
        print(tokenizer.decode([token]), end="", flush=True)
    print(f"decode {decode_rate(times):.2f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    main()
