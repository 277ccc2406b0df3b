"""Flattens a call's arguments and nests its results, by the call spec that torch has serialized.

Python's own containers need no torch. A registered class is made by torch's pytree, if this
process has that and knows the class, and is otherwise a plain dict or tuple.
"""

import dataclasses
import json
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aotload._arrays import is_array
from aotload._errors import InputError

_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list, "collections.deque": deque}
_MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}


class Nesting:
    """One level of a call spec."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._kind: str | None = schema["type"]
        self._children = [Nesting(child) for child in schema["children_spec"]]
        self._keys = _keys_in(schema["context"], len(self._children))
        self._leaf_count: int = sum(it._leaf_count for it in self._children) if self._kind else 1

    @classmethod
    def parse(cls, spec: str) -> "Nesting | None":
        """None for an artifact that was compiled from a bare graph, and has no spec."""
        return cls(json.loads(spec)[1]) if spec else None

    def nest(self, leaves: Iterator[Any]) -> Any:
        if self._kind is None:
            return next(leaves)
        if self._kind in _SEQUENCES:
            return _SEQUENCES[self._kind]([child.nest(leaves) for child in self._children])
        is_plain_mapping = self._kind in _MAPPINGS and self._keys is not None
        if not is_plain_mapping and (spec := self._torchs_spec()):
            return spec.unflatten([next(leaves) for _ in range(self._leaf_count)])
        values = [child.nest(leaves) for child in self._children]
        if self._keys is None:
            return tuple(values)
        return _MAPPINGS.get(self._kind, dict)(zip(self._keys, values, strict=True))

    def _torchs_spec(self) -> Any:
        if (pytree := _pytree()) is None:
            return None
        try:
            return pytree.treespec_loads(json.dumps([1, self._schema]))
        except NotImplementedError:
            return None


def leaves_in(value: object, nesting: Nesting | None) -> Iterator[Any]:
    """In the artifact's order, with the values that are no arrays, which it does not take."""
    parts = None if is_array(value) else _parts(value, nesting._keys if nesting else None)
    if parts is None:
        yield value
        return
    known = nesting._children if nesting and len(nesting._children) == len(parts) else None
    for at, part in enumerate(parts):
        yield from leaves_in(part, known[at] if known else None)


def other_values_in(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Names the arguments that hold no array."""
    named = [*enumerate(args), *kwargs.items()]
    bare = [(name, it) for name, it in named if not any(map(is_array, leaves_in(it, None)))]
    return ", ".join(f"argument {name} is of type {type(it).__name__}" for name, it in bare)


def _parts(value: Any, keys: list[Any] | None) -> Sequence[Any] | None:
    if isinstance(value, (tuple, list, deque)):
        return value
    if isinstance(value, Mapping):
        if keys is None:
            return list(value.values())
        if set(keys) != set(value):
            raise InputError(f"the model was exported with the keys {keys}, not {list(value)}")
        return [value[key] for key in keys]
    if (pytree := _pytree()) and (registered := pytree.SUPPORTED_NODES.get(type(value))):
        return list(registered.flatten_fn(value)[0])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _keys_in(context: object, count: int) -> list[Any] | None:
    """The name of each child, if the context of a mapping or of a dataclass has them."""
    if isinstance(context, dict):
        context = context.get("dict_context")
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    # A dataclass lists the fields that have values, and then those that are None.
    if isinstance(context, list) and [type(part) for part in context] == [list, list]:
        context = context[0]
    if not isinstance(context, list) or len(context) != count:
        return None
    return None if any(isinstance(key, (list, dict)) for key in context) else context


def _pytree() -> Any:
    return sys.modules.get("torch.utils._pytree")
