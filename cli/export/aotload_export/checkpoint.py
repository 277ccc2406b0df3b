"""Loads transformers' own model from a Hugging Face name or folder, leaving its matrices there."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .adapter import CONFIG as ADAPTER_CONFIG
from .adapter import Adapter
from .errors import ExportError, summary, unsupported, warn
from .quantized import unpacked
from .repository import MODELOPT_CONFIG, Repository, read_json, read_tensors
from .schemes import scheme_of
from .stored import Stored, stored

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
#: The types of layer whose memory of earlier tokens is a KV cache, or a state that we may know.
LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "attention",
    "indexed_attention",
    "hybrid_sliding",
    "mlp",
    "moe",
    "linear_attention",
    "conv",
    "mamba",
    "hybrid",
}


def transformers_library() -> Any:
    import transformers  # it takes seconds, and a wrong name is told sooner

    library: Any = transformers
    if int(library.__version__.partition(".")[0]) < 5:
        raise ExportError(f"exporting needs transformers 5, and found {library.__version__}")
    # What matters of its log is reported here, in one line.
    library.logging.set_verbosity(library.logging.CRITICAL)
    library.logging.disable_progress_bar()
    return library


def _class_for(config: Any) -> Any:
    """Given only text, a multimodal model is a causal one."""
    library = transformers_library()
    mappings = (library.MODEL_FOR_CAUSAL_LM_MAPPING, library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    return next((it[type(config)] for it in mappings if type(config) in it), None)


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
        stated = [
            vars(it).pop("quantization_config", None)
            for it in (self.config, self.config.get_text_config())
        ]
        if not any(stated) and self.has(MODELOPT_CONFIG):
            stated = [read_json(self.folder / MODELOPT_CONFIG).get("quantization")]
        self.scheme = next((scheme_of(it) for it in stated if it), None)

    def skeleton(self) -> Any:
        """The model with no weights, so nothing is downloaded for it."""
        kind, config = self._model_class()
        with self._loading(), torch.device("meta"):
            return kind._from_config(copy.deepcopy(config), attn_implementation="eager")

    def _model_class(self) -> tuple[Any, Any]:
        """With its configuration."""
        kind, config = _class_for(self.config), self.config
        is_text_part = kind.config_class is config.sub_configs.get("text_config")
        return kind, config.get_text_config() if is_text_part else config

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a wrong field can fail anywhere in a model's constructor
            raise ExportError(f"transformers cannot load {self.name}: {summary(error)}") from error

    def load(self) -> Any:
        """The model in f32, with eager attention. Its matrices are `Stored`."""
        (kind, config), tensors = self._model_class(), self.tensors()
        with self._loading():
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
                tensors[name] = it
        if self.scheme:
            tensors = unpacked(tensors, self.scheme)
        for name, it in tensors.items():
            if it.element_size() == 1 and (it.is_floating_point() or name.endswith(".weight")):
                raise ExportError(
                    f"{name} is {it.dtype}, and config.json does not say how to read it"
                )
            if it.dim() > 1 and it.is_floating_point() and not isinstance(it, Stored):
                tensors[name] = stored(it)
        return tensors

    def _config(self) -> Any:
        library, family = transformers_library(), self.fields.get("model_type")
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
        self._check_kind(config)
        if self.fields.get("rope_scaling") and self.fields.get("rope_parameters"):
            used = getattr(config.get_text_config(), "rope_parameters", None)
            warn(f"{path} has both rope_scaling and rope_parameters; transformers uses {used}")
        return config

    def _check_kind(self, config: Any) -> None:
        library, family = transformers_library(), self.fields["model_type"]
        is_encoder = type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        if is_encoder or config.is_encoder_decoder or not _class_for(config):
            kind = "has an encoder, and " * (is_encoder or config.is_encoder_decoder)
            problem = f"the architecture {family!r} {kind}is not a causal language model"
            raise ExportError(f"{problem}, and no modules.json makes it an embedding model")
        text = config.get_text_config()
        # Most of what `convert` would refuse is known here, before the weights are downloaded.
        if others := set(getattr(text, "layer_types", None) or ()) - LAYER_TYPES:
            raise unsupported(family, f"it has layers of the type {', '.join(sorted(others))}")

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
        unused = report["unexpected_keys"]
        # AWQ divides some activations by such a tensor, and the weights make up for that.
        if self.scheme and (scales := [it for it in unused if "scale" in it]):
            raise ExportError(
                f"{min(scales)} is a part of {self.scheme.method} that cannot be read"
            )
        if unused:
            warn(f"the model uses {len(unused)} of the weights nowhere, such as {min(unused)}")
