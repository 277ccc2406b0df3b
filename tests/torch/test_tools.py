"""Checking, timing and profiling a package, and the ways in which it gets weights and inputs."""

import json
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import pytest
import torch
from calls import compiled, then
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.export.pt2_archive._package import package_pt2

import aotload


class Keywords(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.ones(1))
        self.model = nn.Sequential(nn.Conv2d(16, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3))

    def forward(self, *, left: Tensor, right: Tensor, verbose: bool, times: int) -> Tensor:
        return self.model(left - right) * times


def keywords() -> dict[str, Tensor]:
    torch.manual_seed(1)
    return {"left": torch.randn(4, 16, 40, 40), "right": torch.randn(4, 16, 40, 40)}


@pytest.fixture(scope="module")
def module() -> nn.Module:
    torch.manual_seed(0)
    return Keywords().requires_grad_(False)


@pytest.fixture(scope="module")
def package(module: nn.Module, tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("keywords") / "model.pt2"
    program = torch.export.export(module, (), keywords() | {"verbose": False, "times": 3})
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    save_file(keywords(), path.with_name("inputs.safetensors"))
    return path


def command(binary: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([binary, *map(str, arguments)], capture_output=True, text=True)


def post(url: str, tensors: dict[str, Tensor]) -> Tensor:
    inputs = [
        {"name": name, "shape": it.shape, "datatype": "FP32", "data": it.flatten().tolist()}
        for name, it in tensors.items()
    ]
    with urllib.request.urlopen(url, json.dumps({"inputs": inputs}).encode()) as response:
        (output,) = json.load(response)["outputs"]
    return torch.tensor(output["data"]).reshape(output["shape"])


@pytest.fixture
def serve(binary: str):
    servers = []

    def start(path: Path) -> str:
        servers.append(
            subprocess.Popen([binary, "serve", path, "--port=0"], stderr=subprocess.PIPE, text=True)
        )
        words = (word for line in servers[-1].stderr for word in line.split())
        return (
            next(it for it in words if it.startswith("http://")).split("/v")[0].rstrip("/,")
            + "/v2/models"
        )

    yield start
    for server in servers:
        server.kill()


def test_tensors_go_by_name_beside_keywords_that_are_compiled_in(
    binary, module, package, serve, tmp_path
) -> None:
    expected, outputs = (
        module(**keywords(), verbose=False, times=3),
        tmp_path / "outputs.safetensors",
    )
    done = command(
        binary,
        "run",
        package,
        "--inputs",
        package.with_name("inputs.safetensors"),
        "--outputs",
        outputs,
    )
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(load_file(outputs)["0"], expected)
    backwards = dict(reversed(keywords().items()))
    torch.testing.assert_close(post(f"{serve(package)}/model/infer", backwards), expected)


def test_a_value_that_is_compiled_in_is_never_ignored_in_silence(module, package) -> None:
    expected, model = module(**keywords(), verbose=False, times=3), aotload.load(package)
    for verbose, times, shown in [(None, 5, "5"), (True, None, "True"), ("a", None, "'a'")]:
        with pytest.raises(aotload.InputError, match=f"would ignore {shown}"):
            model(**keywords(), verbose=verbose, times=times)
    torch.testing.assert_close(model(**keywords(), verbose=None, times=None), expected)
    trusting = aotload.load(package, trust_inputs=True)
    torch.testing.assert_close(trusting(**keywords(), verbose=False, times=3), expected)
    with pytest.raises(aotload.InputError, match="given 3 and now 5"):
        trusting(**keywords(), verbose=False, times=5)


def test_a_run_is_checked_against_torch_on_seeded_inputs(binary, package) -> None:
    done = command(binary, "run", package, "--against-torch", sys.executable, "--json")
    assert done.returncode == 0 and "random from seed 0" in done.stderr, done.stderr
    (output,) = json.loads(done.stdout)["against_torch"]["outputs"]
    assert 0 < output["relative"] < 1e-5
    strict = command(binary, "run", package, "--against-torch", sys.executable, "--tolerance=1e-12")
    assert strict.returncode == 1 and "1 of 1 outputs differ from torch's" in strict.stderr


def test_calls_are_timed_beside_torch(binary, package) -> None:
    flags = ["--inputs", package.with_name("inputs.safetensors"), "--samples=1", "--json"]
    done = command(binary, "bench", package, *flags, "--against-torch", sys.executable)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["results"]
    assert [it["loader"] for it in rows if it["metrics"]["call_seconds"]["median"] > 0] == [
        "aotload",
        "torch",
    ]


@pytest.mark.parametrize("backend", ["native", "libtorch"])
def test_a_profile_has_each_operator_and_kernel(module, package, backend, tmp_path) -> None:
    model, inputs = aotload.load(package, profile=True, backend=backend), list(keywords().values())
    started = time.perf_counter()
    results = [model(*inputs) for _ in range(3)]
    elapsed, profile = time.perf_counter() - started, model.take_profile()
    torch.testing.assert_close(results[2], module(**keywords(), verbose=False, times=3))
    assert (
        profile.calls == 3
        and 0 < sum(it.seconds for it in profile.lines) <= profile.seconds <= elapsed
    )
    convolutions = [it for it in profile.lines if it.name == "convolution"]
    assert sum(it.count for it in convolutions) == 6
    if backend == "native":
        (first,) = (it for it in convolutions if it.shapes == [[4, 16, 40, 40], [64, 16, 3, 3]])
        assert first.multiply_adds == 3 * 4 * 64 * 38 * 38 * 16 * 9
    assert any(it.kind == "kernel" and "tanh" in it.name and it.count == 3 for it in profile.lines)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == sum(it.count for it in profile.lines if it.kind != "other")
    assert "GFLOP/s" in str(profile) and model.take_profile().lines == []


def test_managed_weights_may_lie_otherwise_than_the_export_and_stay_live(module, package) -> None:
    model, own = aotload.load(package), Keywords().requires_grad_(False)
    weights = {
        name: it for name, it in own.state_dict().items() if name in model.get_constant_fqns()
    }
    model.load_constants(weights, check_full_update=True, user_managed=True)
    for _ in range(2):
        torch.testing.assert_close(
            model(*keywords().values()), own(**keywords(), verbose=False, times=3)
        )
        for weight in weights.values():
            weight.data.mul_(0.5)


def test_a_checkpoint_may_lack_a_wrappers_prefix_if_only_one_fits(package, tmp_path) -> None:
    own, file = Keywords().requires_grad_(False), tmp_path / "weights.safetensors"
    save_file(own.model.state_dict(), file)
    found = aotload.load(package, weights=file)(*keywords().values())
    torch.testing.assert_close(found, own(**keywords(), verbose=False, times=3))
    save_file({"bias": own.model[0].bias}, file)
    with pytest.raises(aotload.Error, match=r"could lack the prefix model\.0\. or model\.2\."):
        aotload.load(package, weights=file)


def test_torchs_own_call_gives_our_model_until_it_is_put_back(package) -> None:
    from torch._inductor import aoti_load_package

    with aotload.replace_torch_loader(threads=1):
        assert aoti_load_package(str(package)).report.threads == 1
    assert not isinstance(aoti_load_package(str(package)), aotload.Model)


def test_models_share_pickled_weights(binary, serve, tmp_path) -> None:
    shared, whole = nn.Linear(4, 6, bias=False).requires_grad_(False), torch.randn(9, 6)
    shared.weight.data = whole[3:7].T
    decoder = nn.Sequential(nn.Conv2d(3, 4, 3), shared).requires_grad_(False)
    models = {
        "encoder": (then(shared, torch.sin), torch.randn(2, 4)),
        "decoder": (decoder, torch.randn(1, 3, 6, 6)),
    }
    options = {
        "aot_inductor.package": True,
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "pickle_weights",
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "always_keep_tensor_constants": True,
    }
    files = {
        name: torch._inductor.aot_compile(
            torch.export.export(it, (x,)).module(), (x,), options=options
        )
        for name, (it, x) in models.items()
    }
    package_pt2(str(package := tmp_path / "pair.pt2"), aoti_files=files)
    with zipfile.ZipFile(package) as archive:
        archive.extractall(tmp_path / "unzipped")
    url = serve(package)
    for name, (module, x) in models.items():
        for path in (package, tmp_path / "unzipped"):
            torch.testing.assert_close(aotload.load(path, model_name=name)(x), module(x))
        torch.testing.assert_close(post(f"{url}/pair.{name}/infer", {"0": x}), module(x))
    done = command(binary, "run", package, "--model=encoder", "--against-torch", sys.executable)
    assert done.returncode == 0, done.stderr


def test_inspect_names_what_needs_libtorch_and_agrees_with_a_load(binary, tmp_path) -> None:
    module = then(
        nn.Identity(),
        lambda it: (it.det(), it.matrix_exp(), it.to(torch.cfloat) == 1),
    )
    package = compiled(module, (torch.randn(3, 3),), tmp_path / "model.pt2")
    report = json.loads(
        command(binary, "inspect", package, "--libtorch", sys.prefix, "--json").stdout
    )
    assert report["needs_libtorch_for"] == ["aten::eq.Scalar", "aten::linalg_matrix_exp"]
    refusal = command(binary, "run", package, "--libtorch", sys.prefix).stderr
    assert (
        not report["runs_here"] and "takes a Scalar" in refusal and report["problems"][0] in refusal
    )
