"""The shape of Qwen3.5-0.8B, whose layers have a state, beside llama.cpp and ik_llama.cpp."""

import importlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from commands import AOTLOAD
from engine import beside_peers
from measured_files import SMOL, WIDTHS, made
from samples import Sample

QWEN: dict[str, Any] = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
QWEN |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
QWEN |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
QWEN |= {"tie_word_embeddings": True, "full_attention_interval": 4}
#: llama.cpp's converter joins these, and ik_llama.cpp wants them apart.
JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", 6144),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 16),
}


def checkpoint(folder: Path) -> Path:
    """With random weights, and any tokenizer."""
    if not folder.exists():
        import transformers

        library: Any = transformers
        config = library.AutoConfig.for_model("qwen3_5_text", **QWEN)
        library.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
        for file in Path(snapshot_download(SMOL, allow_patterns="tokenizer*")).glob("tokenizer*"):
            shutil.copyfile(file, folder / file.name)
    return folder


def qwen_package(folder: Path, width: str) -> Path:
    file, flags = folder / f"qwen3.5-{width}.pt2", ("--quantize", width, "--python", sys.executable)
    if file.exists():
        return file
    return made(file, AOTLOAD, "export", checkpoint(folder / "qwen3.5"), "-o", file, *flags)


def split_for_ik(file: Path, llama_cpp: Path) -> Path:
    sys.path.insert(0, str(llama_cpp / "gguf-py"))
    gguf, target = importlib.import_module("gguf"), file.with_stem(f"{file.stem}-ik")
    reader, writer = gguf.GGUFReader(file), gguf.GGUFWriter(target, "qwen35")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        kind, parts = tensor.name.split(".")[-2], {tensor.name: tensor.data}
        if kind in JOINED:
            first, second, rows = JOINED[kind]
            parts = {tensor.name.replace(kind, first): tensor.data[:rows]}
            parts[tensor.name.replace(kind, second)] = tensor.data[rows:]
        for name, data in parts.items():
            writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def samples(folder: Path, rounds: int, llama_cpp: Path, ik_llama_cpp: Path) -> Iterator[Sample]:
    model, whole = checkpoint(folder / "qwen3.5"), folder / "qwen3.5-bf16.gguf"
    converter = (sys.executable, llama_cpp / "convert_hf_to_gguf.py")
    made(whole, *converter, model, "--no-mtp", "--outtype", "bf16", "--outfile", whole)
    for width in ("int8", "int4"):
        package, gguf = qwen_package(folder, width), folder / f"qwen3.5-{width}.gguf"
        quantizer = (llama_cpp / "build/bin/llama-quantize", "--token-embedding-type", "q8_0")
        made(gguf, *quantizer, whole, gguf, WIDTHS[width])
        split = split_for_ik(gguf, llama_cpp)
        for _ in range(rounds):
            yield from beside_peers(width, package, (llama_cpp, gguf), (ik_llama_cpp, split))
