"""llama.cpp's side of the comparison, through the C interface that llama-cpp-python builds.

convert MODEL OUT.gguf          writes the checkpoint's weights in bf16
measure FILE.gguf PROMPT NEW    prints its rates as JSON, for the tokens of `aotload bench`
"""

import ctypes
import json
import os
import sys
import time

import gguf
import llama_cpp
import numpy as np

from commands import SENTENCE

CONTEXT = 8192


def convert(name: str, output: str) -> None:
    import torch  # it would add seconds to each measurement

    from stock_llama import load_pretrained

    model = load_pretrained(name, torch.bfloat16, 1)
    config, writer = model.config, gguf.GGUFWriter(output, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config.dim)
    writer.add_feed_forward_length(config.hidden_dim)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for key, weight in model.named_parameters():
        own = names.get_name(f"model.{key}", try_suffixes=(".weight",)) or "output.weight"
        if weight.dim() == 1:
            writer.add_tensor(own, weight.float().numpy())
            continue
        # llama.cpp rotates neighbours, where transformers pairs the halves of a head.
        halves = 2 if key.endswith(("q_proj.weight", "k_proj.weight")) else 1
        rows = weight.unflatten(0, (-1, halves, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(
            own, rows.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(path: str, prompt_len: int, new_tokens: int) -> None:
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(
        path.encode(), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = CONTEXT
    settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
    context = llama_cpp.llama_init_from_model(model, settings)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def next_token(tokens: list[int]) -> int:
        batch = llama_cpp.llama_batch_get_one(
            array := (ctypes.c_int32 * len(tokens))(*tokens), len(array)
        )
        if llama_cpp.llama_decode(context, batch) != 0:
            sys.exit("llama_decode failed")
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, (vocabulary,)).argmax())

    answer = next_token(SENTENCE)  # this also maps the weights
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
    started = time.perf_counter()
    tokens, prefilled = [next_token(list(range(1, prompt_len + 1)))], time.perf_counter()
    while len(tokens) < new_tokens:
        tokens.append(next_token(tokens[-1:]))
    decode = (new_tokens - 1) / (time.perf_counter() - prefilled)
    print(
        json.dumps(
            {"prefill": prompt_len / (prefilled - started), "decode": decode, "answer": answer}
        )
    )


if __name__ == "__main__":
    if sys.argv[1] == "convert":
        convert(*sys.argv[2:])
    else:
        measure(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
