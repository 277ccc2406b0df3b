"""Exports each row, checks aotload against torch's own runner on it, and prints a table."""

import argparse
import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

HERE = Path(__file__).resolve().parent
AOTLOAD = HERE.parents[1] / "target/release/aotload"
#: The largest difference from torch, as a share of its largest value. All rows are in f32.
ALLOWED = 1e-5
ROWS = """
    plain-Llama 2.5 .so linked
    U-Net 2.5 .so appended
    U-Net 2.5 .so frozen
    GPT-2 2.6 .pt2 linked
    sampler 2.6 .so appended
    ConvNeXt 2.6 .pt2 frozen
    Qwen3 2.8 .so appended
    ViT 2.8 .pt2 absent
    ResNet 2.8 .pt2 linked
    spectrogram 2.8 .pt2 linked
    Llama 2.11 .pt2 linked
    BERT 2.11 .pt2 linked
    Whisper 2.11 .so linked
    CLIP 2.11 .pt2 folded
    RoBERTa 2.11 .pt2 frozen
    recommender 2.11 .pt2 blob
    Gemma2 2.16 .pt2 blob
    Mixtral 2.16 .pt2 linked
    static-cache 2.16 .pt2 linked
    T5 2.16 .pt2 appended
    Swin 2.16 .so linked
    MobileNet 2.16 .pt2 linked
    U-Net 2.16 .pt2 absent
    wav2vec2 2.16 .pt2 linked
    random-sampler 2.16 .so linked
    LSTM 2.16 .pt2 linked
    spectrogram 2.16 .pt2 linked
"""


def output_of(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)}:\n{done.stderr[-2000:]}")
    return done.stdout


def python(version: str, *arguments: object) -> str:
    return output_of(HERE.parent / "torch/python", version, "-W", "ignore", *arguments)


@functools.cache
def environment(version: str) -> str:
    return python(version, "-c", "import sys; print(sys.prefix, end='')")


def difference(ours: Tensor, torchs: Tensor) -> float:
    if (ours.dtype, ours.shape) != (torchs.dtype, torchs.shape):
        return torch.inf
    gap, scale = (ours.double() - torchs.double()).abs().max(), torchs.double().abs().max()
    return float((gap / scale).nan_to_num(torch.inf)) if gap != 0 else 0.0


def replay(artifact: Path, flags: list[object]) -> tuple[Any, float]:
    """aotload's last report, and its largest difference from the recorded answers."""
    answers = load_file(artifact.with_suffix(".answers.safetensors"))
    if "greedy" in answers:
        prompt, expected = ",".join(map(str, answers["prompt"].tolist())), answers["greedy"]
        flags += ["--prompt-ids", prompt, "--temperature", 0, "--max-new-tokens", len(expected)]
        report = json.loads(output_of(AOTLOAD, "generate", artifact, *flags))
        return report, 0.0 if report["tokens"] == expected.tolist() else torch.inf
    given, found, differences = artifact.with_suffix(".in"), artifact.with_suffix(".out"), []
    for call in itertools.takewhile(lambda it: f"call{it}.out0" in answers, itertools.count()):
        inputs, expected_outputs = (
            {name.removeprefix(start): it for name, it in answers.items() if name.startswith(start)}
            for start in (f"call{call}.in", f"call{call}.out")
        )
        save_file(inputs, given)
        files = ["--inputs", given, "--outputs", found]
        report = json.loads(output_of(AOTLOAD, "run", artifact, *files, *flags))
        outputs = load_file(found)
        differences += [difference(outputs[name], it) for name, it in expected_outputs.items()]
    return report, max(differences)


def operators(artifact: Path) -> str:
    """Those that the code imports by their C names, apart from the matrix products."""
    code = artifact.read_bytes()
    names = {name.decode() for name in re.findall(rb"\0aoti_torch_cpu_+(\w+)", code)}
    names |= {name.decode() for name in re.findall(rb'"target": "aten::_?([\w.]+)"', code)}
    names = {re.sub(r"scaled_dot.*", "attention", name) for name in names}
    listed = [f"`{name}`" for name in sorted(names) if not name.endswith("mm_out")]
    return ", ".join(listed + ["ATen's C++"] * (b"\0_ZN2at4_ops" in code))


def check(folder: Path, row: list[str]) -> tuple[bool, str]:
    """Whether it matches torch, and its line of the table."""
    family, version, suffix, variant = row
    artifact = folder / f"{family}-{version}-{variant}" / f"model{suffix}"
    artifact.parent.mkdir(exist_ok=True)
    flags: list[object] = ["--json", "--libtorch", environment(version)]
    if variant == "absent":
        flags += ["--weights", artifact.with_suffix(".weights.safetensors")]
    try:
        if not artifact.with_suffix(".answers.safetensors").exists():
            python(version, HERE / "export.py", family, variant, artifact)
        report, largest = replay(artifact, flags)
    except RuntimeError as error:
        return False, f"| {family} | {version} | FAILED |\n{error}"
    verdict = "same tokens" if "tokens" in report else f"{largest:.0e}" if largest else "0"
    cells = [family, version, f"`{suffix}`", variant, operators(artifact), report["backend"]]
    cells.append(verdict if largest <= ALLOWED else f"WRONG: {largest}")
    return largest <= ALLOWED, f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default, all")
    parser.add_argument("--keep", type=Path, help="a folder whose exports are reused and kept")
    arguments = parser.parse_args()
    rows = [line.split() for line in ROWS.strip().splitlines()]
    rows = [row for row in rows if row[0] in (arguments.families or row)]
    if not rows:
        parser.error("no row has such a family")
    for row in rows:
        environment(row[1])  # two threads must not both install one
    print("| Family | torch | File | Weights | Operators | Backend | Difference |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        failures = 0
        for passed, line in pool.map(
            functools.partial(check, arguments.keep or Path(scratch)), rows
        ):
            print(line, flush=True)
            failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
