"""Any causal language model of transformers at a tiny size, with random weights."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
import transformers

library: Any = transformers

LAYERS, WINDOW, CONTEXT, VOCABULARY = 3, 5, 64, 123
MOST_PARAMETERS = 50_000_000
#: The keys that an indexer chooses.
DENSE_TOKENS = 72

#: Each value, with the names that configurations have for it. Few widths fill a vector register
#: or a panel exactly, and the window and the chunks are shorter than the sequences.
_SIZES: list[tuple[Any, str]] = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (48, "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim"),
    (48, "adapter_in_dim adapter_out_dim adapter_input_size"),
    (56, "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim"),
    (56, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_intermediate_size"),
    (20, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (20, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads"),
    (4, "encoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads num_global_key_value_heads"),
    (12, "head_dim kv_channels"),
    (24, "global_head_dim kv_lora_rank q_lora_rank"),
    (8, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input"),
    (10, "qk_nope_head_dim v_head_dim"),
    (6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts n_group zero_expert_num"),
    (1, "topk_group first_k_dense_replace num_dense_layers max_window_layers pad_token_id"),
    (2, "bos_token_id eos_token_id decoder_start_token_id"),
    (4, "mamba_n_heads index_n_heads indexer_n_heads"),
    (8, "mamba_chunk_size chunk_size linear_key_head_dim"),
    (20, "linear_value_head_dim linear_head_dim mamba_d_state"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (16, "index_head_dim indexer_head_dim"),
    (DENSE_TOKENS, "index_topk indexer_budget"),
    (1, "indexer_kv_heads attn_layer_offset"),
    (2, "attn_layer_period heads_per_ngram"),
    (4, "indexer_compress_ratio split_ngram_parts"),
    (101, "ngram_vocab_size_base"),
    ([1], "attn_layer_indices ple_layer_ids"),
    (0, "num_kv_shared_layers"),
    (WINDOW, "sliding_window window_size"),
    (24, "attention_chunk_size"),
    (CONTEXT, "max_position_embeddings n_positions max_target_positions max_seq_len"),
    (True, "is_decoder use_sliding_window"),
    (3.0, "attn_logit_softcapping"),
]
SIZES = {name: value for value, names in _SIZES for name in names.split()}

_BOTH = ["sliding_attention", "full_attention"]
#: What the rule above gets wrong.
SPECIAL: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2] * 3}
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    # Its scales are stored times this. Small, they would drown in our noise and amplify rounding.
    "dory": {"initializer_range": 1.0},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 1}, "vq_config": {"base_channels": 32}},
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": _BOTH * 2, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _BOTH * 2},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "mamba2": {"head_dim": 24, "n_groups": 2},
    "reformer": {"axial_pos_embds": False},
    "stablelm": {"partial_rotary_factor": 0.5, "rope_parameters": None},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def families() -> list[str]:
    return sorted(library.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _tiny_fields(usual: Any) -> dict[str, Any]:
    names = {it.name for it in dataclasses.fields(usual)}
    fields = {name: SIZES[name] for name in names & SIZES.keys()}
    layers = getattr(usual, "num_hidden_layers", None)
    for name in names:
        value = vars(usual).get(name)
        if isinstance(value, library.PreTrainedConfig):
            fields[name] = _tiny_fields(value) | {"model_type": value.model_type}
        elif isinstance(value, list) and len(value) == layers and name not in fields:
            kinds = [it for at, it in enumerate(value) if it not in value[:at]]
            is_numbering = value == list(range(len(value)))
            fields[name] = value[:LAYERS] if is_numbering else (kinds * LAYERS)[:LAYERS]
    if "kv_lora_rank" in fields:  # latent attention has a key for each head
        fields = fields | {"num_key_value_heads": 4}
        fields.pop("head_dim", None)
    return fields | SPECIAL.get(usual.model_type, {})


def tiny_config(family: str, **fields: Any) -> Any:
    kind = library.CONFIG_MAPPING[family]
    return kind(**_tiny_fields(kind()) | fields)


def save_tiny_model(folder: Path, family: str, **fields: Any) -> None:
    """No norm is left at one and no bias at zero."""
    torch.manual_seed(0)
    config = tiny_config(family, **fields)
    is_multimodal = type(config) in library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = library.AutoModelForImageTextToText if is_multimodal else library.AutoModelForCausalLM
    with torch.device("meta"):
        count = kind.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it has {count:,} parameters")
    model = kind.from_config(config).float().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.2)
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)


def reference_model(folder: Path | str) -> Any:
    """As a user of transformers loads it, with the plainest code that it has."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    is_causal = (
        type(library.AutoConfig.from_pretrained(folder)) in library.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    kind = library.AutoModelForCausalLM if is_causal else library.AutoModelForImageTextToText
    model = kind.from_pretrained(folder, dtype=torch.float32, **plain)
    return model.eval().requires_grad_(False)
