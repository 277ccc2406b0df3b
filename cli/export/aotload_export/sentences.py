"""Reads an embedding model or a cross-encoder as sentence-transformers would."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .adapter import CONFIG as ADAPTER_CONFIG
from .checkpoint import Checkpoint, transformers_library
from .errors import ExportError, summary
from .repository import Repository, read_any_json, read_json, read_tensors
from .stored import loaded

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
#: A Transformer module's own settings are in the first of these.
TRANSFORMER_SETTINGS = [
    f"sentence_{it}_config.json"
    for it in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
TOKENIZER_FILES = ["*token*.json", "vocab.*", "merges.txt", "*.model"]
#: In the order in which their vectors are joined, each with its older switch.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = {"Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"}
POOLED = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


def is_encoder(repository: Repository) -> bool:
    repository.fetch([MODULES, "config.json", ADAPTER_CONFIG])
    has_config = repository.has("config.json")
    return repository.has(MODULES) or (
        has_config and _is_classifier(read_json(repository.folder / "config.json"))
    )


def _is_classifier(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ()
    return any(str(it).endswith("ForSequenceClassification") for it in names)


class TextModel(nn.Module):
    """Padded texts give a row each: an embedding, or one score."""

    def __init__(self, transformer: Any, takes_types: bool, pooling: list[str], head: Any) -> None:
        super().__init__()
        self.transformer, self.takes_types = transformer, takes_types
        self.pooling, self.head = pooling, head

    def forward(self, tokens: Tensor, mask: Tensor, types: Tensor) -> Any:
        inputs = {"input_ids": tokens, "attention_mask": mask}
        inputs |= {"token_type_ids": types} if self.takes_types else {}
        first = self.transformer(**inputs, return_dict=True)[0]
        pooled = [_pool(it, first, mask[..., None].float()) for it in self.pooling]
        return self.head(torch.cat(pooled, 1) if pooled else first)


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    """The padding is on the right."""
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    places = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    weights = mask * places if mode == "weightedmean" else mask
    if mode == "lasttoken":
        weights = (places == mask.sum(1, keepdim=True)).float()
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if "sqrt" in mode else total)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=1)


class _Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]


class EncoderCheckpoint(Checkpoint):
    """Whatever it cannot reproduce is refused before the weights are downloaded."""

    def __init__(self, model: str, revision: str | None, adapter: str | None) -> None:
        super().__init__(model, revision, adapter)
        self.fetch([MODULES, SETTINGS, *TRANSFORMER_SETTINGS, *TOKENIZER_FILES])
        self.settings = self._optional(SETTINGS)
        own = next(filter(None, map(self._optional, TRANSFORMER_SETTINGS)), {})
        is_cross = self.settings.get("model_type") == "CrossEncoder" or not self.has(MODULES)
        self.task = "rerank" if is_cross else "embed"
        if self.settings.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise self._refusal(f"it is a {self.settings['model_type']}")
        with self._wrong_values():
            self._check_transformer(own)
            self.modules = self._modules()
            self.prompt = self._prompt()
            self.tokenizer = self._tokenizer(bool(own.get("do_lower_case")))
            positions = getattr(self.config, "max_position_embeddings", -1)
            limits = (self.tokenizer.model_max_length, positions if positions > 0 else 1 << 24)
            self.context = int(own.get("max_seq_length") or min(limits))

    def _refusal(self, cause: str) -> ExportError:
        return ExportError(f"aotload cannot reproduce {self.name}: {cause}")

    @contextlib.contextmanager
    def _wrong_values(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            problem = f"{self.name} has a wrong setting for sentence-transformers"
            raise ExportError(f"{problem}: {summary(error)}") from error

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if self.has(name) else {}

    def _check_kind(self, config: Any) -> None:
        if config.is_encoder_decoder:
            raise self._refusal(f"the architecture {config.model_type!r} has a decoder too")

    def _model_class(self) -> tuple[Any, Any]:
        library = transformers_library()
        mapping = library.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        mapping = mapping if self.task == "rerank" else library.MODEL_MAPPING
        if type(self.config) not in mapping:
            raise self._refusal(f"transformers has no such model of {self.config.model_type!r}")
        return mapping[type(self.config)], self.config

    def _check_fit(self, report: dict[str, Any]) -> None:
        """An embedding uses neither BERT's pooler nor the head that it was trained with."""
        if self.task == "embed":
            missing = [it for it in report["missing_keys"] if not it.startswith("pooler.")]
            report = report | {"missing_keys": missing, "unexpected_keys": []}
        super()._check_fit(report)

    def _only(self, what: str, given: dict[str, Any], read: str, **usual: Any) -> None:
        """A setting that is not read must be empty, or have its usual value."""
        for name, value in given.items():
            if name not in read.split() and value and value != usual.get(name):
                raise self._refusal(f"its {what} has {name} = {value!r}")

    def _check_transformer(self, own: dict[str, Any]) -> None:
        task, output, name = {
            "embed": ("feature-extraction", "last_hidden_state", "token_embeddings"),
            "rerank": ("sequence-classification", "logits", "scores"),
        }[self.task]
        text = {"text": {"method": "forward", "method_output_name": output}}
        usual = {"transformer_task": task, "modality_config": text, "module_output_name": name}
        self._only("Transformer", own, "max_seq_length do_lower_case unpad_inputs", **usual)
        if self.task == "rerank" and not _is_classifier(self.fields):
            raise self._refusal("it scores with a model that is no classifier")
        if self.task == "rerank" and self.config.num_labels != 1:
            raise self._refusal(f"it gives {self.config.num_labels} scores, and a ranking needs 1")

    def _modules(self) -> list[tuple[str, str, dict[str, Any]]]:
        """The kind, folder and settings of each that follows the transformer."""
        if not self.has(MODULES):
            return []
        found = []
        for at, entry in enumerate(read_any_json(self.folder / MODULES)):
            library, *_, kind = entry["type"].split(".")
            known = [{"Transformer"}, {"Pooling"}, {"Dense", "Normalize", "Dropout"}][min(at, 2)]
            is_placed = bool(entry["path"]) == (at > 0) and (at == 0 or self.task == "embed")
            if library != "sentence_transformers" or kind not in known or not is_placed:
                raise self._refusal(f"its module {at} is {entry['type']} in {entry['path']!r}")
            if at:
                self.fetch([MODULES, name := f"{entry['path']}/config.json"])
                has_none = kind == "Normalize" and not self.has(name)
                found.append(
                    (kind, entry["path"], {} if has_none else read_json(self.folder / name))
                )
        if self.task == "embed" and not found:
            raise self._refusal("it has no Pooling")
        return found

    def _prompt(self) -> str:
        """What goes before every text."""
        name = self.settings.get("default_prompt_name")
        prompt = str(self.settings["prompts"][name] or "") if name else ""
        if prompt and not (self.modules and self.modules[0][2].get("include_prompt", True)):
            raise self._refusal("it has a default prompt that is not simply a text's start")
        return prompt

    def _tokenizer(self, lowers: bool) -> Any:
        from tokenizers import normalizers

        with self._loading():
            tokenizer = transformers_library().AutoTokenizer.from_pretrained(self.folder)
        # With no files, transformers makes one of special tokens alone.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise self._refusal("it has no tokenizer that a tokenizer.json can hold")
        if tokenizer.truncation_side != "right":
            raise self._refusal("its tokenizer cuts long texts at their start")
        backend = tokenizer.backend_tokenizer
        if lowers:
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        return tokenizer

    def text_model(self) -> TextModel:
        """In f32, and all in memory."""
        pooling: list[str] = []
        head = nn.Sequential()
        with self._wrong_values():
            for kind, folder, settings in self.modules:
                if kind == "Pooling":
                    pooling = self._pooling(settings)
                elif kind == "Dense":
                    head.extend(self._dense(folder, settings))
                elif kind == "Normalize":
                    self._only(kind, settings, "", **POOLED)
                    head.append(_Normalize())
            if self.task == "rerank":
                head.append(self._activation(self._scores_activation()))
            elif width := self.settings.get("truncate_dim"):
                head.append(_Truncate(int(width)))
        transformer = self.load()
        transformer.config.use_cache = False
        takes_types = "token_type_ids" in self.tokenizer.model_input_names
        model = TextModel(transformer, takes_types, pooling, head)
        for module in model.modules():
            for name, it in [*module.named_parameters(recurse=False)]:
                setattr(module, name, nn.Parameter(loaded(it).detach().clone(), False))
        return model.eval()

    def _pooling(self, settings: dict[str, Any]) -> list[str]:
        switches = {f"pooling_mode_{old}": mode for mode, old in POOLINGS.items()}
        read = "embedding_dimension word_embedding_dimension include_prompt pooling_mode"
        self._only("Pooling", settings, " ".join([read, *switches]))
        switched = [mode for name, mode in switches.items() if settings.get(name)]
        modes = settings.get("pooling_mode") or switched or "mean"
        modes = [modes] if isinstance(modes, str) else list(modes)
        if unknown := set(modes) - POOLINGS.keys():
            raise self._refusal(f"its Pooling has the mode {min(unknown)!r}")
        return modes

    def _dense(self, folder: str, settings: dict[str, Any]) -> list[nn.Module]:
        self._only("Dense", settings, "in_features out_features bias activation_function", **POOLED)
        sizes = settings["in_features"], settings["out_features"]
        linear, name = nn.Linear(*sizes, settings.get("bias", True)), f"{folder}/model.safetensors"
        nn.ModuleDict({"linear": linear}).load_state_dict(read_tensors(self.fetch([name]) / name))
        return [linear, self._activation(settings.get("activation_function", "torch.nn.Tanh"))]

    def _scores_activation(self) -> str:
        stated = (
            self.settings.get("activation_fn"),
            (self.fields.get("sentence_transformers") or {}).get("activation_fn"),
            self.fields.get("sbert_ce_default_activation_function"),
        )
        return str(next(filter(None, stated), "torch.nn.Sigmoid"))

    def _activation(self, path: str) -> Any:
        name = path.rpartition(".")[2]
        if not path.startswith("torch.nn.") or name not in ACTIVATIONS:
            raise self._refusal(f"it has the activation {path}")
        return getattr(nn, name)()
