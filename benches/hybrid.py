"""The shape of Qwen3.5-0.8B, most of whose layers have a state, beside llama.cpp and its forks."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from commands import AOTLOAD, THREADS, output_of
from engine import NEW_TOKENS, PROMPT, our_rates
from measured_files import SMOL, WIDTHS, made
from samples import Sample

QWEN: dict[str, Any] = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
QWEN |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
QWEN |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
QWEN |= {"tie_word_embeddings": True, "full_attention_interval": 4}
#: The best of these counts. ik_llama.cpp can rearrange the weights as it loads them.
FORK_SETTINGS = {"-rtr": "0,1"}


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


def their_rates(source: Path, file: Path) -> dict[str, float]:
    program = source / "build/bin/llama-bench"
    known = [it for it in FORK_SETTINGS.items() if it[0] in output_of(program, "--help")]
    sizes = ["-p", PROMPT, "-n", NEW_TOKENS, "-t", THREADS, "-r", 1, "-o", "json"]
    rows = json.loads(
        output_of(program, "-m", file, *sizes, *(it for pair in known for it in pair))
    )
    counts = {"prefill": "n_prompt", "decode": "n_gen"}
    return {phase: max(it["avg_ts"] for it in rows if it[key]) for phase, key in counts.items()}


def samples(folder: Path, rounds: int, llama_cpp: Path, fork: list[Path]) -> Iterator[Sample]:
    model, whole = checkpoint(folder / "qwen3.5"), folder / "qwen3.5-bf16.gguf"
    converter = (sys.executable, llama_cpp / "convert_hf_to_gguf.py")
    made(whole, *converter, model, "--no-mtp", "--outtype", "bf16", "--outfile", whole)
    for width in ("int8", "int4"):
        package, gguf = (folder / f"qwen3.5-{width}.{it}" for it in ("pt2", "gguf"))
        flags = ("--quantize", width, "--python", sys.executable)
        made(package, AOTLOAD, "export", model, "-o", package, *flags)
        quantizer = (llama_cpp / "build/bin/llama-quantize", "--token-embedding-type", "q8_0")
        made(gguf, *quantizer, whole, gguf, WIDTHS[width])
        for _ in range(rounds):
            peers = {it.name: their_rates(it, gguf) for it in (llama_cpp, *fork)}
            ours = our_rates(package, sequences="1")
            for peer, theirs in peers.items():
                for phase, rate in theirs.items():
                    yield Sample(f"{width}, {phase}", "tokens/s", peer, ours[1, phase], rate)
