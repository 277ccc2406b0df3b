"""What a package says about itself. docs/export.md gives the format."""

import inspect
import json
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint
from .format2 import Format2
from .graph import Matrix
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


def manifest(module: Format2, context: int, dtype: str, bytes_per_token: int) -> dict[str, Any]:
    graph, inputs = module.graph, list(inspect.signature(module.forward).parameters)
    states = [{"input": "cache", "per": "token", "dtype": dtype, "elements": graph.kv_elements}]
    if elements := sum(graph.states):
        states.append({"input": "state", "per": "sequence", "dtype": "fp32", "elements": elements})
    return {
        "version": 1,
        "task": "generate",
        "context": context,
        "vocabulary": graph.vocabulary,
        "bytes_per_token": bytes_per_token,
        "inputs": inputs if elements else inputs[: inputs.index("slots")],
        "outputs": ["logits"],
        "states": states,
        "weights": {f"{name}.weight": _role(it) for name, it in module.matrices.items()},
    }


def name_of(model: str) -> str:
    return Path(model).resolve().name if Path(model).is_dir() else model


def _role(matrix: Matrix) -> str:
    if matrix.is_looked_up:
        return "tied" if matrix.is_multiplied else "table"
    return "expert" if matrix.experts else "dense"


def metadata(manifest: dict[str, Any], quantize: str | None) -> dict[str, str]:
    """The part of it that users find with torch's own `get_metadata`."""
    fields = {
        "format_version": 2,
        "model": manifest["name"],
        "context_length": manifest["context"],
        "quantization": quantize or "none",
        "vocabulary_size": manifest["vocabulary"],
    }
    for cache in manifest["states"][:1]:
        fields |= {"kv_elements": cache["elements"], "kv_dtype": cache["dtype"]}
        fields["bytes_per_token"] = manifest["bytes_per_token"]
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
