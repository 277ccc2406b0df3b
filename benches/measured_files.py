"""The files that are measured. Each is made once, and then found in its folder."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from commands import AOTLOAD, ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Our `--quantize`, and llama.cpp's name for that width.
WIDTHS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def made(file: Path, *command: object) -> Path:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
    return file


def by_script(file: Path, script: str, *arguments: str) -> Path:
    return made(file, sys.executable, ROOT / "benches" / script, *arguments, file)


def llama_shape_for_cuda(folder: Path, *, tenth: bool) -> Path:
    file = folder.resolve() / ("cuda-tenth" if tenth else "cuda-8b") / "model.so"
    fake = [sys.executable, "-m", "fake_h100", "--kernels", file.with_suffix(".kernels.json")]
    flags = ["--device", "cuda", *["--tenth"] * tenth]
    return made(file, *fake, ROOT / "benches/make_8b_shape.py", file, *flags)


def smol_package(folder: Path, width: str) -> Path:
    file, flags = folder / f"smol-{width}.pt2", [] if width == "bf16" else ["--quantize", width]
    return made(file, AOTLOAD, "export", SMOL, "-o", file, "--python", sys.executable, *flags)


def smol_gguf(folder: Path, width: str, llama_cpp: Path) -> Path:
    file = folder / f"smol-{width}.gguf"
    if width != "bf16":
        whole = smol_gguf(folder, "bf16", llama_cpp)
        return made(file, llama_cpp / "build/bin/llama-quantize", whole, file, WIDTHS[width])
    checkpoint = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    converter = (sys.executable, llama_cpp / "convert_hf_to_gguf.py")
    return made(file, *converter, checkpoint, "--outtype", "bf16", "--outfile", file)
