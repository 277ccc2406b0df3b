"""A loaded model, called as torch's own is."""

import json
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any

from aotload import _arrays, _native
from aotload._errors import InputError
from aotload._loader import Loader, Path, paths_in
from aotload._nesting import Nesting, leaves_in, other_values_in
from aotload._profile import Profile, profile_from
from aotload._report import CudaGraphs, Input, LoadReport, WorkingMemory, input_from, report_from


class Model:
    """What `load` gives. It has the methods of torch's `AOTICompiledModel`, and a few more.

    Any thread may call it. Calls release the GIL, and `num_runners` of them run side by side.
    """

    loader: Loader
    """The same model, on flat lists of tensors."""
    inputs: tuple[Input, ...]
    """The tensors that it takes, in the order of `loader.run`."""
    report: LoadReport
    """What the load chose, and what it cost."""

    def __init__(
        self, native: _native.Model, is_seeded: bool = False, trusts_inputs: bool = False
    ) -> None:
        self._native, self._trusts_inputs = native, trusts_inputs
        self._first_values: dict[int, object] = {}
        self.loader = Loader(native, is_seeded)
        self.inputs = tuple(input_from(*it) for it in native.inputs())
        self.report = report_from(native.report())
        self._takes, self._gives = map(Nesting.parse, self.get_call_spec())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on arguments that nest as in the export, and nests the results so too."""
        is_flat = not kwargs and len(args) == len(self.inputs) and all(map(_arrays.is_array, args))
        leaves = args if is_flat else tuple(leaves_in((args, kwargs), self._takes))
        arrays = args if is_flat else tuple(filter(_arrays.is_array, leaves))
        if len(arrays) < len(self.inputs) and (others := other_values_in(args, kwargs)):
            counts = f"takes {len(self.inputs)} tensors or arrays, and was given {len(arrays)}"
            raise InputError(f"the model {counts}: {others}")
        if len(leaves) > len(arrays):
            self._check_compiled_in(leaves)
        results = self.loader.run(arrays)
        return self._gives.nest(iter(results)) if self._gives else results

    def _check_compiled_in(self, leaves: tuple[Any, ...]) -> None:
        """The export has compiled its own values in for these, and kept no record of them."""
        for at, value in enumerate(leaves):
            if isinstance(value, (Number, str)):
                if not self._trusts_inputs:
                    raise InputError(
                        f"the model would ignore {value!r}, since the export compiled its own "
                        "in and does not tell which; pass None, or load with trust_inputs=True"
                    )
                first = self._first_values.setdefault(at, value)
                if first is not value and first != value:
                    raise InputError(
                        f"the model was given {first!r} and now {value!r}, and would ignore that, "
                        "since the export compiled one value in"
                    )

    def get_metadata(self) -> dict[str, str]:
        """What torch and the exporting program have noted in the package.

        >>> model.get_metadata()["AOTI_DEVICE_KEY"]
        'cpu'
        """
        return self.loader.get_metadata()

    def get_call_spec(self) -> list[str]:
        """How the arguments and the results nest, for `torch.utils._pytree.treespec_loads`."""
        return self.loader.get_call_spec()

    def get_constant_fqns(self) -> list[str]:
        """The names of the parameters and buffers, as the exported module has them.

        >>> "norm.weight" in model.get_constant_fqns()
        True
        """
        return self.loader.get_constant_fqns()

    def get_constant(self, fqn: str) -> Any:
        """A copy of a constant, on the host: a tensor if torch is imported, or else NumPy's.

        >>> model.get_constant("norm.weight").ndim
        1
        """
        return _arrays.converter(None)(self._native.read_constant(fqn))

    def load_constants(
        self,
        constants_map: Mapping[str, Any],
        *,
        check_full_update: bool,
        user_managed: bool = False,
        allow_h2d_copy: bool = False,
    ) -> None:
        """Gives constants new values. If a name, a type or a shape is wrong, nothing changes.

        >>> halved = model.get_constant("norm.weight") / 2
        >>> model.load_constants({"norm.weight": halved}, check_full_update=False)

        Args:
            constants_map: Tensors or arrays, by the names of `get_constant_fqns`.
            check_full_update: Whether it is an error to leave out a parameter.
            user_managed: Keeps the tensors and uses them where they lie, with no copy. One that
                the compiler has laid out in another order is copied before each call.
            allow_h2d_copy: Has no effect, since tensors on the host are always taken.
        """
        self.loader.load_constants(constants_map, False, check_full_update, user_managed)

    def replace_weights(self, weights: Path | Iterable[Path]) -> None:
        """Takes constants by name from safetensors files, or folders of them, with no copy."""
        for name in self._native.replace_weights(paths_in(weights)):
            self.loader._mirrored.pop(name, None)

    def read_ahead(self) -> None:
        """Starts reading mapped weights in the background, which speeds up a first, cold call."""
        self._native.read_ahead()

    def working_memory(self) -> WorkingMemory:
        """What the model's calls hold now, and the most that they have held."""
        return WorkingMemory(*self._native.working_memory())

    def cuda_graphs(self) -> CudaGraphs | None:
        """What `load(cuda_graphs=True)` has done so far. None if the model uses no graphs."""
        fields = json.loads(self._native.cuda_graphs())
        return None if fields is None else CudaGraphs(**fields)

    def take_profile(self) -> Profile:
        """Where the time of its calls has gone since the last profile. It needs `profile=True`."""
        return profile_from(self._native.take_profile())

    def close(self) -> None:
        """Gives back the weights, the code and the threads. Results stay valid.

        It waits for a call that is under way, and may be repeated.
        """
        self._native.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> "Model":
        """As under torch, a copy of a module that holds the model shares it."""
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a model cannot be pickled: pass its path, and load that in each process")

    def __repr__(self) -> str:
        return f"<aotload.Model on {self.report.device}, {self.report.backend} backend>"
