"""What a package says about itself. docs/export.md gives the format."""

import json
from pathlib import Path
from typing import Any

from .checkpoint import Checkpoint, locate, read_json

FORMAT_VERSION = 1
TOKENIZERS = ["tokenizer.json", "tokenizer.model"]
SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
GENERATION = "generation_config.json"


def metadata(model: str, context: int, quantize: str | None) -> dict[str, str]:
    return {
        "aotload.format_version": str(FORMAT_VERSION),
        "aotload.model": Path(model).resolve().name if Path(model).is_dir() else model,
        "aotload.context_length": str(context),
        "aotload.quantization": quantize or "none",
    }


def attachments(model: str, checkpoint: Checkpoint) -> dict[str, bytes]:
    """The model's own files for its tokenizer, its chat template and its stop tokens."""
    folder = locate(model, [*TOKENIZERS, *SETTINGS, GENERATION])
    tokenizers, settings = (
        [name for name in names if (folder / name).is_file()] for names in (TOKENIZERS, SETTINGS)
    )
    files = {name: (folder / name).read_bytes() for name in tokenizers[:1] + settings}
    generation = read_json(folder / GENERATION) if (folder / GENERATION).is_file() else {}
    stops = {*_ids(generation.get("eos_token_id")), *_ids(checkpoint.fields.get("eos_token_id"))}
    return files | {GENERATION: json.dumps(generation | {"eos_token_id": sorted(stops)}).encode()}


def _ids(field: Any) -> list[int]:
    return [it for it in (field if isinstance(field, list) else [field]) if isinstance(it, int)]
