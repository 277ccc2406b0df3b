"""Decoding with and without speculation, where it should gain and where it must not lose."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from commands import AOTLOAD, ROOT, THREADS, json_of
from hybrid import qwen_package
from measured_files import gguf_of, package_of
from samples import Sample
from server import crowd
from servers import serving

NEW_TOKENS, PLAIN = 280, "--no-speculation"
CODE = (ROOT / "benches/samples.py").read_text()
EDIT = "Rename `Sample` to `Measurement` everywhere in this code, and write out the whole file."
#: A model this small needs the first change made for it.
START = f"```python\n{CODE.partition('class Sample')[0]}class Measurement("
#: The question, how the answer starts, and the temperature.
TASKS = {
    "Editing code": (f"```python\n{CODE}```\n\n{EDIT}", START, 0.0),
    "Prose": ("Write a long essay on how rivers have shaped cities.", "", 0.7),
}
#: llama.cpp's two ways to draft from n-grams, with their defaults.
NGRAMS = ("ngram-simple", "ngram-mod")


def prompt_of(task: str) -> str:
    question, start, _ = TASKS[task]
    role = "<|start_of_role|>{}<|end_of_role|>"
    return f"{role.format('user')}{question}<|end_of_text|>\n{role.format('assistant')}{start}"


def both_ways(work: str, file: Path, *flags: object) -> tuple[Sample, str]:
    command = [AOTLOAD, "generate", file, *flags, "--json"]
    reports = json_of(*command), json_of(*command, PLAIN)
    if reports[0]["tokens"] != reports[1]["tokens"]:
        sys.exit(f"{work}: speculation has changed the tokens")
    ours, plain = (it["run"]["decode_tokens_per_second"] for it in reports)
    return Sample(work, "tokens/s", PLAIN, ours, plain), reports[0].get("text")


def their_rate(llama_cpp: Path, gguf: Path, kind: str, task: str, seed: int) -> Any:
    """A fresh server each time, since it would draft from its earlier answers."""
    command = (llama_cpp / "build/bin/llama-server", "-m", gguf, "-t", THREADS, "-c", 2048)
    body = {"prompt": prompt_of(task), "temperature": TASKS[task][2], "seed": seed}
    with serving(*command, "--spec-type", kind) as server:
        answer = server.ask("/completion", body | {"n_predict": NEW_TOKENS})
    return answer["timings"]["predicted_per_second"]


def samples(folder: Path, rounds: int, llama_cpp: Path) -> Iterator[Sample]:
    gguf = gguf_of(folder, "granite-4", "int8", llama_cpp)
    for seed, task in ((seed, task) for seed in range(rounds) for task in TASKS):
        job = ["--prompt", prompt_of(task), "--temperature", TASKS[task][2], "--seed", seed]
        for width in ("bf16", "int8"):
            file, work = package_of(folder, "granite-4", width), f"{task}, {width}"
            sample, text = both_ways(work, file, *job, "--max-new-tokens", NEW_TOKENS)
            if task == "Editing code" and "[Measurement]" not in text:
                sys.exit(f"{work}: the model has not edited the code")
            yield sample
        for kind in ("none", *NGRAMS):
            theirs = their_rate(llama_cpp, gguf, kind, task, seed)
            yield sample._replace(peer=f"llama.cpp with {kind}", theirs=theirs)

    yield from costly_rows(folder, rounds)


def costly_rows(folder: Path, rounds: int) -> Iterator[Sample]:
    """Where a wrong guess would cost the most."""
    experts, state = package_of(folder, "granite", "int8"), qwen_package(folder, "int8")
    for seed in range(rounds):
        job = ["--max-new-tokens=96", "--seed", seed]
        half = ["--memory", experts.stat().st_size // 2, "--temperature=0.7"]
        half += ["--prompt", prompt_of("Prose")]
        yield both_ways("Prose, experts from storage", experts, *job, *half)[0]
        # Its weights are random. A penalty below 1 keeps it to a few tokens, so there are guesses.
        few = ["--prompt-ids=1,2,3", "--temperature=2", "--top-k=4", "--repetition-penalty=0.02"]
        yield both_ways("A few tokens at random, with a state", state, *job, *few, "--ignore-eos")[
            0
        ]
    serve = (AOTLOAD, "serve", package_of(folder, "granite-4", "int8"))
    with serving(*serve) as ours, serving(*serve, PLAIN) as plain:
        for rates in [(crowd(ours, it), crowd(plain, it)) for it in range(rounds + 1)][1:]:
            yield Sample("Prose, eight at once", "tokens/s", PLAIN, *rates)
