"""A model on flat lists of tensors."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from aotload import _arrays, _native
from aotload._errors import InputError

Path: TypeAlias = str | os.PathLike[str]


def paths_in(given: Path | Iterable[Path] | None) -> list[Path]:
    if given is None:
        return []
    return [given] if isinstance(given, (str, os.PathLike)) else list(given)


class Loader:
    """`Model.loader`, which has the methods of torch's `AOTIModelPackageLoader`.

    Any thread may call it, and `num_runners` calls run side by side.
    """

    def __init__(self, native: _native.Model, is_seeded: bool = False) -> None:
        self._native = native
        self._is_parameter = dict(native.constants())
        self._call_spec = native.call_spec()
        self._metadata = native.metadata()
        self._streams = native.cuda_streams()
        #: The tensors that the user manages and that the model cannot use where they lie.
        self._mirrored: dict[str, Any] = {}
        self._follows_torch = not is_seeded and native.draws_random_numbers()

    @staticmethod
    def load_metadata_from_package(
        model_package_path: Path, model_name: str | None = None
    ) -> dict[str, str]:
        """What `get_metadata` would give. None of the package's code runs."""
        return _native.Model.metadata_of(model_package_path, model_name)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs the model. The results are the same kind of array as the first input."""
        if self._mirrored:
            self._native.write_constants(self._offers(self._mirrored), False)
        torch = sys.modules.get("torch") if self._follows_torch else None
        key = int(torch.randint(2**63 - 1, (), device="cpu")) if torch else None
        outputs = self._native.run([_arrays.offer(array, self._streams) for array in inputs], key)
        convert = _arrays.converter(next(iter(inputs), None))
        return [None if output is None else convert(output) for output in outputs]

    def boxed_run(self, inputs: list[Any]) -> list[Any]:
        """Like `run`, and empties the list."""
        outputs = self.run(inputs)
        inputs.clear()
        return outputs

    def get_metadata(self) -> dict[str, str]:
        """As `Model.get_metadata`."""
        return dict(self._metadata)

    def get_call_spec(self) -> list[str]:
        """As `Model.get_call_spec`."""
        return list(self._call_spec)

    def get_constant_fqns(self) -> list[str]:
        """As `Model.get_constant_fqns`."""
        return list(self._is_parameter)

    def load_constants(
        self,
        constants_map: Mapping[str, Any],
        use_inactive: bool,
        check_full_update: bool,
        user_managed: bool = False,
        allow_h2d_copy: bool = False,
    ) -> None:
        """As `Model.load_constants`. There is no inactive buffer: it would be a second copy."""
        if use_inactive:
            raise InputError("aotload keeps one copy of the weights, and has no inactive buffer")
        parameters = (name for name, is_parameter in self._is_parameter.items() if is_parameter)
        if check_full_update and (absent := [it for it in parameters if it not in constants_map]):
            raise InputError(f"a full update also needs {', '.join(absent)}")
        copied = self._native.write_constants(self._offers(constants_map), user_managed)
        kept = {name: it for name, it in self._mirrored.items() if name not in constants_map}
        self._mirrored = kept | {name: constants_map[name] for name in copied}

    def _offers(self, arrays: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [(name, _arrays.offer(it, self._streams)) for name, it in arrays.items()]

    def update_constant_buffer(
        self,
        tensor_map: Mapping[str, Any],
        use_inactive: bool,
        validate_full_updates: bool,
        user_managed: bool = False,
    ) -> None:
        """torch's other name for `load_constants`."""
        self.load_constants(tensor_map, use_inactive, validate_full_updates, user_managed)
