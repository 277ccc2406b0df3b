"""Decoding with and without speculation, on an edit of code and on prose."""

import sys
from collections.abc import Iterator
from pathlib import Path

from commands import AOTLOAD, ROOT, json_of
from measured_files import made
from samples import Sample

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = (ROOT / "benches/samples.py").read_text()
EDIT = "Rename `pairs` to `turns` in this code, and write out the whole file."
#: The question, how the answer starts, and the temperature.
TASKS = {
    "Editing code": (f"{EDIT}\n\n```python\n{CODE}```", "```python\n", 0.0),
    "Prose": ("Write a long essay on how rivers have shaped cities.", "", 0.7),
}


def samples(folder: Path, rounds: int) -> Iterator[Sample]:
    for width, flags in {"bf16": [], "int8": ["--quantize", "int8"]}.items():
        file = folder / f"smol-360m-{width}.pt2"
        made(file, AOTLOAD, "export", MODEL, "-o", file, "--python", sys.executable, *flags)
        for task, (question, start, temperature) in TASKS.items():
            prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{start}"
            job = ["--prompt", prompt, "--temperature", temperature, "--json"]
            for seed in range(rounds):
                command = [AOTLOAD, "generate", file, *job, "--max-new-tokens=320", "--seed", seed]
                reports = json_of(*command), json_of(*command, "--no-speculation")
                if reports[0]["tokens"] != reports[1]["tokens"]:
                    sys.exit(f"{task}: speculation has changed the tokens")
                ours, plain = (it["run"]["decode_tokens_per_second"] for it in reports)
                yield Sample(f"{task}, {width}", "tokens/s", "--no-speculation", ours, plain)
