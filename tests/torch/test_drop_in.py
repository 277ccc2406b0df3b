"""The Python package beside torch's own loaders, in one process."""

import dataclasses
import functools
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import torch.utils._pytree as pytree
from safetensors.torch import load_file
from torch import Tensor, nn

import aotload
from answers import torch_runner

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
MISALIGNED_BF16 = FIXTURES / "artifacts/2.6-bf16.pt2"


@dataclasses.dataclass
class Pair:
    left: Tensor
    right: Tensor
    absent: Tensor | None = None


class Extremes(NamedTuple):
    low: Tensor
    high: Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")
pytree._register_namedtuple(Extremes, serialized_type_name="tests.Extremes")


class Nested(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("offset", torch.randn(3))

    def forward(
        self, batch: dict[str, Any], times: int, pair: Pair, *, gain: Tensor, total: Tensor
    ) -> Any:
        hidden = self.linear(batch["x"]) * times + self.offset + batch["more"][1] - batch["more"][0]
        total += gain
        return {
            "pair": Pair(hidden * pair.left, pair.right - gain),
            "list": [Extremes(hidden.amin(1), hidden.amax(1)), None, hidden.shape[0] + 1],
            "types": OrderedDict(half=hidden.bfloat16(), mask=hidden > 0, turned=hidden.T),
            "same": pair.right,
        }


def arguments(rows: int) -> tuple[tuple[Any, ...], dict[str, Tensor]]:
    torch.manual_seed(rows)
    first, second, left, right, gain, total = (torch.randn(3) for _ in range(6))
    batch = {"x": torch.randn(rows, 4), "more": [first, second]}
    return (batch, 3, Pair(left, right)), {"gain": gain, "total": total}


@pytest.fixture(scope="module")
def nested(tmp_path_factory: pytest.TempPathFactory) -> Path:
    package, (args, kwargs) = tmp_path_factory.mktemp("nested") / "nested.pt2", arguments(5)
    shapes = torch.export.ShapesCollection()
    shapes[args[0]["x"]] = {0: torch.export.Dim("rows", max=64)}
    program = torch.export.export(Nested(), args, kwargs, dynamic_shapes=shapes, strict=False)
    options = {"aot_inductor.metadata": {"author": "tests"}, "always_keep_tensor_constants": True}
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(package), inductor_configs=options
    )
    return package


#: It vouches for the number among the arguments.
trusting = functools.partial(aotload.load, trust_inputs=True)


def assert_same(ours: Any, torchs: Any) -> None:
    (ours, our_nesting), (torchs, torchs_nesting) = map(pytree.tree_flatten, (ours, torchs))
    assert our_nesting == torchs_nesting
    torch.testing.assert_close(ours, torchs, check_stride=True)


@pytest.mark.parametrize("backend", ["native", "libtorch"])
@pytest.mark.parametrize("rows", [1, 7])
def test_nested_arguments_and_results(nested: Path, backend: Any, rows: int) -> None:
    (args, kwargs), (_, torchs_kwargs) = arguments(rows), arguments(rows)
    expected = torch_runner(nested)(*args, **torchs_kwargs)
    with trusting(nested, backend=backend) as model:
        reordered = dict(reversed(args[0].items()))
        found = model(reordered, *args[1:], total=kwargs["total"], gain=kwargs["gain"])
    assert_same(found, expected)
    assert_same(kwargs, torchs_kwargs)


def test_it_takes_torchs_arguments_and_gives_torchs_facts(nested: Path) -> None:
    ours, torchs = aotload.load(str(nested), False, -1), torch_runner(nested)
    assert ours.get_metadata() == torchs.get_metadata()
    assert ours.get_metadata()["author"] == "tests"
    assert ours.loader.get_call_spec() == torchs.loader.get_call_spec()
    assert sorted(ours.get_constant_fqns()) == sorted(torchs.get_constant_fqns())


@pytest.mark.parametrize("user_managed", [False, True])
def test_a_state_dict_is_loaded(nested: Path, user_managed: bool) -> None:
    model, module, (args, kwargs) = trusting(nested), Nested(), arguments(2)
    constants = module.state_dict(keep_vars=True)
    model.load_constants(constants, check_full_update=True, user_managed=user_managed)
    assert_same(model(*args, **kwargs)["pair"], module(*args, **kwargs)["pair"])
    module.offset.add_(1)
    assert model.get_constant("offset").equal(module.offset) == user_managed


def test_nothing_is_copied(nested: Path) -> None:
    model, (args, kwargs) = trusting(nested), arguments(64)
    results = model(*args, **kwargs)
    assert results["same"].data_ptr() == args[2].right.data_ptr()
    held, left = model.working_memory().held_bytes, results["pair"].left
    del results
    assert model.working_memory().held_bytes == left.nbytes < held


def test_tensors_that_dlpack_cannot_describe(nested: Path) -> None:
    model, (args, kwargs) = trusting(nested), arguments(3)
    expected = model(*args, **kwargs)["pair"]
    args[0]["x"].requires_grad_()
    kwargs["gain"] = torch.complex(kwargs["gain"], -kwargs["gain"]).conj().imag
    assert kwargs["gain"].is_neg()
    assert_same(model(*args, **kwargs)["pair"], expected)


def test_a_wrong_keyword_is_named(nested: Path) -> None:
    args, kwargs = arguments(3)
    with pytest.raises(aotload.InputError, match=r"\['gain', 'total'\], not \['gain', 'sum'\]"):
        trusting(nested)(*args, gain=kwargs["gain"], sum=kwargs["total"])


def test_a_library_loads_as_under_aot_load() -> None:
    library = FIXTURES / "artifacts/2.8-f16-appended.so"
    answers = load_file(library.with_suffix(".answers.safetensors"))
    inputs = answers["call0.in0"], answers["call0.in1"]
    ours, torchs = aotload.load(str(library), torch.device("cpu")), torch_runner(library)
    torch.testing.assert_close(ours(*inputs), torchs(*inputs), atol=0.01, rtol=0)


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    return torch.from_numpy(2 * x.numpy())


doubled.register_fake(torch.empty_like)


class Custom(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return doubled(x + 1) + 1


def test_an_operator_that_is_written_in_python(tmp_path: Path) -> None:
    package, x = str(tmp_path / "custom.pt2"), torch.arange(4.0)
    program = torch.export.export(Custom(), (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=package)
    with aotload.load(package) as model:
        assert (model.report.backend, model(x).tolist()) == ("libtorch", [3, 5, 7, 9])


class Conjugate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.fft.ihfft(x)


def test_a_result_that_libtorch_only_flags_as_conjugate(tmp_path: Path) -> None:
    package, x = str(tmp_path / "conjugate.pt2"), torch.arange(6.0)
    program = torch.export.export(Conjugate(), (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=package)
    assert torch._inductor.aoti_load_package(package)(x).is_conj()
    with aotload.load(package) as model:
        torch.testing.assert_close(model(x), torch.fft.ihfft(x))


def run_python(script: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-c", script, *map(str, arguments)], check=True)


WITHOUT_TORCH = """
import sys, numpy, aotload
ones = lambda *shape: numpy.ones(shape, "f4")
batch, pair = {"x": ones(2, 4), "more": [ones(3), ones(3)]}, {"right": 5 * ones(3), "left": ones(3)}
results = aotload.load(sys.argv[1])(batch, None, pair, gain=ones(3), total=ones(3))
assert results["pair"]["right"].tolist() == [4, 4, 4] and list(results["pair"]) == ["left", "right"]
(low, high), none, count = results["list"]
assert (low < high).all() and none is None and count == 3
assert results["types"]["half"].dtype.name == "bfloat16"
assert "torch" not in sys.modules
"""


def test_without_torch_registered_classes_are_dicts_and_tuples(nested: Path) -> None:
    run_python(WITHOUT_TORCH, nested)


TORCH_AFTERWARDS = """
import sys, numpy, aotload
path, inputs = sys.argv[1], [numpy.int32([[1, 2, 3]]), numpy.int32([0, 1, 2])]
models = [aotload.load(path, backend=it, trust_inputs=True) for it in ("native", "libtorch")]
before = [model(*inputs) for model in models]
assert "torch" not in sys.modules

import torch, answers, pathlib
tensors = [torch.from_numpy(array) for array in inputs]
expected = answers.torch_runner(pathlib.Path(path))(*tensors)
for model, earlier in zip(models, before):
    with model:
        found = model(*tensors)
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)
    assert (found.float().numpy() == earlier.astype("f4")).all()
"""


def test_torch_can_be_imported_afterwards() -> None:
    run_python(TORCH_AFTERWARDS, MISALIGNED_BF16)


class Bags(nn.Module):
    def forward(self, table: Tensor, indices: Tensor, starts: Tensor) -> Any:
        # In every mode, with and without an end that comes early and a row for padding.
        return [
            torch.ops.aten._embedding_bag(table, indices, starts, False, mode, False, None, *more)
            for mode in range(3)
            for more in ((False, -1), (True, 1))
        ]


def test_a_package_of_sources_gives_every_result_of_embedding_bag(tmp_path: Path) -> None:
    inputs = (torch.randn(9, 2), torch.tensor([1, 2, 3, 1, 5, 6, 1, 8]), torch.tensor([0, 2, 2, 7]))
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(Bags(), inputs),
        package_path=str(tmp_path / "sources.pt2"),
        inductor_configs={"aot_inductor.package_cpp_only": True},
    )
    torch.testing.assert_close(aotload.load(package, backend="native")(*inputs), Bags()(*inputs))
