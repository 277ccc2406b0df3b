"""What a package says about itself. docs/export.md gives the formats."""

import json
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint, read_json
from .graph import Graph

TOKENIZERS = ["tokenizer.json", "tokenizer.model"]
SETTINGS = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
GENERATION = "generation_config.json"


def metadata(
    model: str, version: int, graph: Graph, context: int, dtype: str, quantize: str | None
) -> dict[str, str]:
    fields = {
        "format_version": version,
        "model": Path(model).resolve().name if Path(model).is_dir() else model,
        "context_length": context,
        "quantization": quantize or "none",
    }
    if version == 2:
        fields["vocabulary_size"] = graph.vocabulary
        fields["kv_elements"] = graph.kv_elements
        fields["kv_dtype"] = dtype
    return {f"aotload.{name}": str(value) for name, value in fields.items()}


def attachments(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The model's own files for its tokenizer, its chat template and its stop tokens."""
    folder = checkpoint.fetch([*TOKENIZERS, *SETTINGS, GENERATION])
    tokenizers, settings, generations = (
        [it for it in names if (folder / it).exists() or (folder / it).is_symlink()]
        for names in (TOKENIZERS, SETTINGS, [GENERATION])
    )
    files = {it.replace("/", "."): (folder / it).read_bytes() for it in tokenizers[:1] + settings}
    generation = read_json(folder / GENERATION) if generations else {}
    sources = (generation, checkpoint.fields, checkpoint.fields.get("text_config") or {})
    stops = {token for it in sources for token in _ids(it.get("eos_token_id"))}
    return files | {GENERATION: json.dumps(generation | {"eos_token_id": sorted(stops)}).encode()}


def _ids(field: Any) -> list[int]:
    return [it for it in (field if isinstance(field, list) else [field]) if isinstance(it, int)]
