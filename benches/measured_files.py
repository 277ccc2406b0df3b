"""The files that are measured. Each is made once, and then found in its folder."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from commands import AOTLOAD, ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTS = {
    "smol": SMOL,
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "granite-4": "ibm-granite/granite-4.0-350m",
}
#: The shape of Llama 3.1 8B in int4, with random weights.
RANDOM_8B = "llama-8b"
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


def package_of(folder: Path, model: str, width: str) -> Path:
    file, flags = folder / f"{model}-{width}.pt2", [] if width == "bf16" else ["--quantize", width]
    if model == RANDOM_8B:
        return by_script(file, "make_int4_shape.py", "--llama")
    export = (AOTLOAD, "export", CHECKPOINTS[model], "--python", sys.executable)
    return made(file, *export, "-o", file, *flags)


def gguf_of(folder: Path, model: str, width: str, llama_cpp: Path) -> Path:
    file = folder / f"{model}-{width}.gguf"
    if model == RANDOM_8B:
        return by_script(file, "make_8b_gguf.py", str(llama_cpp))
    if file.exists():
        return file
    if width != "bf16":
        whole = gguf_of(folder, model, "bf16", llama_cpp)
        return made(file, llama_cpp / "build/bin/llama-quantize", whole, file, WIDTHS[width])
    files = ["*.json", "merges.txt", "model*.safetensors"]
    checkpoint = snapshot_download(CHECKPOINTS[model], allow_patterns=files)
    converter = (sys.executable, llama_cpp / "convert_hf_to_gguf.py")
    return made(file, *converter, checkpoint, "--outtype", "bf16", "--outfile", file)
