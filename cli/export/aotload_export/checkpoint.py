"""Loads transformers' own model from a Hugging Face name or folder, leaving its matrices there."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .adapter import CONFIG as ADAPTER_CONFIG
from .adapter import Adapter
from .errors import ExportError, summary, unsupported, warn
from .repository import Repository, read_json, read_tensors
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


def _transformers() -> Any:
    import transformers  # it takes seconds, and a wrong name is told sooner

    library: Any = transformers
    if int(library.__version__.partition(".")[0]) < 5:
        raise ExportError(f"exporting needs transformers 5, and found {library.__version__}")
    # What matters of its log is reported here, in one line.
    library.logging.set_verbosity(library.logging.CRITICAL)
    library.logging.disable_progress_bar()
    return library


class Checkpoint(Repository):
    def __init__(self, model: str, revision: str | None = None, adapter: str | None = None) -> None:
        super().__init__(model, revision)
        self.adapter = Adapter(adapter) if adapter else None
        if self.has(ADAPTER_CONFIG):
            if self.adapter and self.adapter.folder.resolve() != self.folder.resolve():
                raise ExportError(f"{model} has an adapter of its own, and only one can be merged")
            self.adapter = Adapter(model, self.revision)
            # As in transformers, only a folder can be its own adapter's base.
            is_whole = self.has("config.json") and any(self.folder.glob("model*.safetensors"))
            if not (is_whole and Path(model).is_dir()):
                super().__init__(*self.adapter.base())
        self.fields = read_json(self.folder / "config.json")
        self.config = self._config()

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
        if self.adapter:
            self.adapter.merge_into(model)
        return model.eval().requires_grad_(False)

    def tensors(self) -> dict[str, Tensor]:
        """By their names in the files."""
        tensors: dict[str, Tensor] = {}
        for path in self._shards():
            for name, it in read_tensors(path).items():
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
