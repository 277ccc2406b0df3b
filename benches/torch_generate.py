"""Streams greedy text from torch's own runner: the peer for the time to the first token."""

import argparse

from tokenizers import Tokenizer

from torch_runner import Runner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact")
    parser.add_argument("--tokenizer-path", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    arguments = parser.parse_args()

    runner = Runner(arguments.artifact)
    tokenizer = Tokenizer.from_file(arguments.tokenizer_path)
    prompt = tokenizer.encode(arguments.prompt).ids
    for token, _ in runner.greedy(prompt, arguments.max_new_tokens):
        print(tokenizer.decode([token]), end="", flush=True)


if __name__ == "__main__":
    main()
