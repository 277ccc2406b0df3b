"""Merges a LoRA adapter of peft's into a model, and refuses any other kind."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ExportError
from .repository import Repository, read_json, read_tensors
from .stored import Block, Stored, loaded, stored

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
#: Any other setting that is turned on may change the arithmetic.
KNOWN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("base_model_name_or_path", "revision", "init_lora_weights"),
    # The tensors and the model show these.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out"),
    # These are for training, or are only notes.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "unsloth_fixed"),
}
#: The others, such as PiSSA, also change the base model's weights.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter(Repository):
    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name, revision)
        self.settings = read_json(self.folder / CONFIG)
        self._check_settings()

    def base(self) -> tuple[str, str | None]:
        """The name and the revision of the model that it was trained on."""
        name = self.settings.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            problem = f"the adapter {self.name} names no base model"
            raise ExportError(f"{problem}; export that model with --adapter {self.name}")
        return name, self.settings.get("revision")

    def _check_settings(self) -> None:
        settings, start = self.settings, self.settings.get("init_lora_weights", True)
        unknown = [name for name, it in settings.items() if it and name not in KNOWN_SETTINGS]
        if settings.get("peft_type") != "LORA":
            raise self._refusal(f"it is of the type {settings.get('peft_type')}, and not LoRA")
        if start not in PLAIN_INITIALIZATIONS:
            raise self._refusal(f"its init_lora_weights is {start}")
        if unknown:
            raise self._refusal(f"it sets {unknown[0]}")

    def _refusal(self, cause: str) -> ExportError:
        remedy = "merge it with peft's merge_and_unload, and export the result"
        return ExportError(f"the adapter {self.name} cannot be merged: {cause}; {remedy}")

    def merge_into(self, model: nn.Module) -> None:
        """Each changed weight is a new one, so a weight that was tied to it stays as it was."""
        if not (path := self.fetch([WEIGHTS]) / WEIGHTS).exists():
            raise self._refusal(f"it has no {WEIGHTS}")
        factors: dict[str, dict[str, Tensor]] = {}
        for key, tensor in read_tensors(path).items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if found := re.fullmatch(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))", name):
                factors.setdefault(found[1], {})[found[2] or found[3]] = tensor.float()
            else:
                self._replace(model, name, stored(tensor) if tensor.dim() > 1 else tensor.float())
        for name, pair in factors.items():
            self._replace(model, f"{name}.weight", self._merged(model, name, pair))

    def _parameter(self, model: nn.Module, name: str) -> Tensor:
        try:
            return model.get_parameter(name)
        except AttributeError:
            raise self._refusal(f"the model has no {name}") from None

    def _replace(self, model: nn.Module, name: str, new: Tensor) -> None:
        if (shape := self._parameter(model, name).shape) != new.shape:
            raise self._refusal(f"its {name} is {list(new.shape)}, and the model's {list(shape)}")
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, nn.Parameter(new, requires_grad=False))

    def _merged(self, model: nn.Module, name: str, pair: dict[str, Tensor]) -> Stored:
        weight = self._parameter(model, f"{name}.weight").detach()
        if [it.dim() for it in pair.values()] != [2, 2] or len(pair["A"]) != pair["B"].shape[1]:
            raise self._refusal(f"its lora_A and lora_B of {name} are no pair of matrices")
        left, right = pair["B"] * self._scale(name, rank=len(pair["A"])), pair["A"]
        # An embedding and GPT-2's Conv1D have a row for each input.
        if not isinstance(model.get_submodule(name), nn.Linear):
            left, right = right.T, left.T

        def read(block: Block) -> Tensor:
            rows, columns = block
            return torch.addmm(loaded(weight[rows, columns]), left[rows], right[:, columns])

        return Stored([len(left), right.shape[1]], read)

    def _scale(self, module: str, rank: int) -> float:
        patterns: dict[str, Any] = self.settings.get("alpha_pattern") or {}
        own = (it for key, it in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self.settings.get("lora_alpha", 8))
        if not isinstance(alpha, int | float):
            raise self._refusal(f"its lora_alpha is {alpha!r}")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)
