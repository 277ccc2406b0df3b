"""What a package says about itself. docs/export.md gives the formats."""

import json
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .graph import Graph
from .repository import Repository, read_json

TOKENIZERS = ["tokenizer.json", "tokenizer.model"]
SETTINGS = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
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
    base, adapter = _files_of(checkpoint), _files_of(checkpoint.adapter)
    # An adapter may come with a tokenizer, for the tokens or the template that it was trained with.
    paths = adapter if adapter.keys() & TOKENIZERS else base | adapter
    names = [it for it in TOKENIZERS if it in paths][:1] + [it for it in SETTINGS if it in paths]
    files = {it.replace("/", "."): paths[it].read_bytes() for it in names}
    generation = read_json(path) if (path := (base | adapter).get(GENERATION)) else {}
    sources = (generation, checkpoint.fields, checkpoint.fields.get("text_config") or {})
    stops = {token for it in sources for token in _ids(it.get("eos_token_id"))}
    return files | {GENERATION: json.dumps(generation | {"eos_token_id": sorted(stops)}).encode()}


def _files_of(repository: Repository | None) -> dict[str, Path]:
    if repository is None:
        return {}
    folder = repository.fetch(names := [*TOKENIZERS, *SETTINGS, GENERATION])
    return {it: folder / it for it in names if repository.has(it)}


def _ids(field: Any) -> list[int]:
    return [it for it in (field if isinstance(field, list) else [field]) if isinstance(it, int)]
