"""Loads transformers' own model from a Hugging Face name or folder, leaving its matrices there."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import ExportError, summary, unsupported, warn
from .stored import stored

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
#: The types of layer that have no memory of earlier tokens but a KV cache.
LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "attention",
    "mlp",
    "moe",
}


def locate(
    model: str, patterns: list[str], revision: str | None = None, is_large: bool = False
) -> Path:
    """The folder of `model`. Of a name on the hub, the files that match are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    (enable_progress_bars if is_large else disable_progress_bars)()
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ExportError(f"{model} is no folder, and downloading it failed: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ExportError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict):
        raise ExportError(f"{path} is not a JSON object")
    return fields


def _transformers() -> Any:
    import transformers  # it takes seconds, and `locate` does without

    library: Any = transformers
    if int(library.__version__.partition(".")[0]) < 5:
        raise ExportError(f"exporting needs transformers 5, and found {library.__version__}")
    # What matters of its log is reported here, in one line.
    library.logging.set_verbosity(library.logging.CRITICAL)
    library.logging.disable_progress_bar()
    return library


class Checkpoint:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name, self.revision = model, revision
        self.folder = locate(model, ["config.json"], revision)
        if not Path(model).is_dir():
            self.revision = self.folder.name  # the commit, since a branch can move meanwhile
        elif revision:
            raise ExportError(f"{model} is a folder, which has no revision {revision}")
        self.fields = read_json(self.folder / "config.json")
        self.config = self._config()

    def fetch(self, patterns: list[str]) -> Path:
        is_large = any(it.endswith(".safetensors") for it in patterns)
        return locate(self.name, patterns, self.revision, is_large)

    def load(self) -> Any:
        """The model in f32, with eager attention. Its matrices are `Stored`."""
        kind, config = _transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)], self.config
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        tensors = self.tensors()
        try:
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except Exception as error:  # a wrong field can fail anywhere in a model's constructor
            problem = f"transformers cannot load {self.name}: {summary(error)}"
            raise ExportError(problem) from error
        self._check_fit(report)
        return model.eval().requires_grad_(False)

    def tensors(self) -> dict[str, Tensor]:
        """By their names in the files."""
        tensors: dict[str, Tensor] = {}
        for path in self._shards():
            try:
                shard = safe_open(path, "pt")
                mapped = {name: shard.get_tensor(name) for name in shard.offset_keys()}
            except (OSError, SafetensorError) as error:
                raise ExportError(f"cannot read {path}: {error}") from error
            for name, it in mapped.items():
                if name in tensors:
                    raise ExportError(f"{name} is in {path} and in another shard; remove one")
                if it.is_floating_point() and it.element_size() == 1:
                    raise ExportError(f"{name} is {it.dtype}; export the unquantized checkpoint")
                tensors[name] = stored(it) if it.dim() > 1 and it.is_floating_point() else it
        return tensors

    def _config(self) -> Any:
        library, family = _transformers(), self.fields.get("model_type")
        path, known = self.folder / "config.json", library.CONFIG_MAPPING
        if not isinstance(family, str):
            raise ExportError(f"{path} has no model_type")
        if family not in known:
            problem = f"transformers {library.__version__} has no architecture {family!r}"
            raise ExportError(f"{problem}, and a repository's own code is never run")
        try:
            config = library.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # its validators have no common base for their errors
            raise ExportError(f"{path} has a wrong value: {summary(error)}") from error
        if type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ExportError(f"the architecture {family!r} is not a causal language model")
        text = config.get_text_config()
        if any(getattr(it, "quantization_config", None) for it in (config, text)):
            raise ExportError("the checkpoint is quantized; export the original one")
        # Most of what `convert` would refuse is known here, before the weights are downloaded.
        if others := set(getattr(text, "layer_types", None) or ()) - LAYER_TYPES:
            raise unsupported(family, f"it has layers of the type {', '.join(sorted(others))}")
        if self.fields.get("rope_scaling") and self.fields.get("rope_parameters"):
            used = getattr(text, "rope_parameters", None)
            warn(f"{path} has both rope_scaling and rope_parameters; transformers uses {used}")
        return config

    def _shards(self) -> list[Path]:
        """The files that transformers would read, and no stale one beside them."""
        named = getattr(self.config, "transformers_weights", None)
        for name in [str(named)] if named else [WEIGHTS, INDEX]:
            if not (path := self.fetch([name]) / name).exists() and not path.is_symlink():
                continue
            if path.suffix != ".json":
                return [path]
            shards = read_json(path).get("weight_map")
            if not isinstance(shards, dict) or {type(it) for it in shards.values()} != {str}:
                raise ExportError(f"{path} has no weight_map from tensors to files")
            names = sorted(set(shards.values()))
            folder = self.fetch(names)
            return [folder / it for it in names]
        pattern = "model-*-of-*.safetensors"
        if unlisted := [] if named else sorted(self.fetch([pattern]).glob(pattern)):
            return unlisted
        raise ExportError(f"{self.name} has no {named or WEIGHTS}; save it again with transformers")

    def _check_fit(self, report: dict[str, Any]) -> None:
        """transformers fills what is missing or misshapen with random numbers."""
        problems = [f"{name} is missing" for name in sorted(report["missing_keys"])]
        for name, found, wanted in sorted(report["mismatched_keys"]):
            problems.append(f"{name} is {list(found)}, and should be {list(wanted)}")
        if problems:
            where = f"the weights in {self.folder}"
            raise ExportError(f"{where} do not fit its config.json: {problems[0]}")
        if unused := report["unexpected_keys"]:
            warn(f"the model uses {len(unused)} of the weights nowhere, such as {min(unused)}")
