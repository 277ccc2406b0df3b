"""The prompts and the keyword arguments of an `Engine`'s methods."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from aotload._errors import InputError
from aotload._options import named

Messages: TypeAlias = Sequence[Mapping[str, Any]]
#: A text, token ids, or the messages of a chat.
Prompt: TypeAlias = str | Sequence[int] | Messages


class Settings(TypedDict, total=False):
    """docs/engine.md describes each."""

    max_new_tokens: int | None
    min_new_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    stop: str | Sequence[str]
    stop_tokens: Sequence[int]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    allowed_tokens: Callable[[list[int]], Iterable[int] | None] | None
    chat_template_kwargs: Mapping[str, Any]


def native_settings(given: Settings, samples: int) -> dict[str, Any]:
    if unknown := given.keys() - (known := Settings.__annotations__).keys():
        raise TypeError(f"{min(unknown)} is no setting; they are {', '.join(known)}")
    settings: dict[str, Any] = {name: it for name, it in given.items() if it is not None}
    for name, value in (settings | {"samples": samples}).items():
        if isinstance(value, int) and value < 0 and not name.endswith("_penalty"):
            raise InputError(f"{name} cannot be {value}")
    stop = settings.pop("stop", ())
    stops = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(it, str) for it in stops):
        raise TypeError("stop takes texts, and stop_tokens takes token ids")
    own = {
        "samples": samples,
        "logit_bias": dict(settings.pop("logit_bias", {})),
        "stop_tokens": settings.pop("stop_tokens", ()),
        "logprobs": settings.pop("logprobs", None),
        "prompt_logprobs": settings.pop("prompt_logprobs", None),
        "allowed_tokens": settings.pop("allowed_tokens", None),
        "chat_template_kwargs": as_json(settings.pop("chat_template_kwargs", None)),
    }
    return own | {"shared_with_c": named(stop=stops, **settings)}


def as_json(fields: Mapping[str, Any] | None) -> str:
    return json.dumps(dict(fields or {}))


def native_prompt(prompt: Prompt) -> str | list[int] | dict[str, str]:
    if isinstance(prompt, str):
        prompt.encode()  # names a lone surrogate
        return prompt
    is_list = isinstance(prompt, Iterable) and not isinstance(prompt, (bytes, bytearray, Mapping))
    items: list[Any] = list(prompt) if is_list else [None]
    if items and all(isinstance(it, Mapping) for it in items):
        return {"messages": json.dumps([dict(it) for it in items])}
    if not all(hasattr(it, "__index__") for it in items):
        raise TypeError("a prompt is a text, a list of token ids or a list of messages")
    tokens = [operator.index(it) for it in items]
    if wrong := [it for it in tokens if not 0 <= it < 1 << 31]:
        raise InputError(f"token {wrong[0]} is out of range")
    return tokens
