"""make_8b_gguf.py LLAMA_CPP OUTPUT: Llama 3.1 8B's shape with random weights, in our widths."""

import importlib
import sys
from pathlib import Path

import numpy as np

VOCABULARY, WIDTH, HIDDEN, LAYERS, HEADS, KV_HEADS = 128256, 4096, 14336, 32, 32, 8
#: The outputs and the inputs of a layer's matrices.
MATRICES = {"attn_q": (WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
MATRICES |= dict.fromkeys(["attn_k", "attn_v"], (WIDTH // HEADS * KV_HEADS, WIDTH))
MATRICES |= dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH))


def blocks(outputs: int, inputs: int, bits: int) -> np.ndarray:
    """Each is a scale in f16 and 32 integers. The scales keep the activations' variance."""
    generator, shape = np.random.default_rng(0), (outputs, inputs // 32)
    drawn = generator.integers(256, size=(*shape, 2 + 4 * bits), dtype=np.uint8)
    scales = generator.choice([-1, 1], (*shape, 1)) * inputs**-0.5 / (74 if bits == 8 else 4.6)
    drawn[..., :2] = scales.astype(np.float16).view(np.uint8)
    return drawn.reshape(outputs, -1)


def main() -> None:
    sys.path.insert(0, str(Path(sys.argv[1]) / "gguf-py"))
    gguf = importlib.import_module("gguf")
    writer, types = gguf.GGUFWriter(sys.argv[2], "llama"), gguf.GGMLQuantizationType
    sizes = {"vocab_size": VOCABULARY, "context_length": 16384, "embedding_length": WIDTH}
    sizes |= {"block_count": LAYERS, "feed_forward_length": HIDDEN}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}
    for name, size in sizes.items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    table, ones = blocks(VOCABULARY, WIDTH, 8), np.ones(WIDTH, np.float32)
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", table, raw_dtype=types.Q8_0)
    writer.add_tensor("output_norm.weight", ones)
    matrices = {name: blocks(*shape, 4) for name, shape in MATRICES.items()}
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", ones)
        for name, matrix in matrices.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", matrix, raw_dtype=types.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
