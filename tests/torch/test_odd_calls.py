"""Calls that an export does not vouch for give the exported program's answer, or an error."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.export import Dim

import aotload
from case import Wrapper
from stock_export import compile_module

HAS_ASSERTS = torch.__version__ >= "2.16"
ROWS = {0: Dim("rows")}
BACKENDS = ["native", "libtorch"]


@pytest.fixture
def export(tmp_path: Path):
    def run(function, *inputs, shapes=None, name="model.pt2", options=None) -> Path:
        if not isinstance(function, nn.Module):
            function, shapes = Wrapper(function), shapes and (shapes,)
        options = {"aot_inductor.compile_wrapper_opt_level": "O0"} | (options or {})
        with torch.no_grad():
            compile_module(function.eval(), inputs, tmp_path / name, shapes, options)
        return tmp_path / name

    return run


def bare(package: Path) -> Path:
    with zipfile.ZipFile(package) as archive:
        library = archive.read(next(it for it in archive.namelist() if it.endswith(".so")))
    package.with_suffix(".so").write_bytes(library)
    return package.with_suffix(".so")


def test_a_small_size_runs_only_where_the_code_keeps_within_its_tensors(export) -> None:
    def function(a, b, c, d, e):
        return a[1] - a[0], b[:2].mean(0), c[-2:].sum(0), d.cumsum(0)[1] * 2, e.sum(0) + e[-1]

    usual = [torch.randn(4, 3) for _ in range(5)]
    package = export(function, *usual, shapes=tuple({0: Dim(it)} for it in "abcde"))
    for path, backend in [(package, "native"), (package, "libtorch"), (bare(package), "native")]:
        model = aotload.load(path, backend=backend, trust_inputs=True)
        for at, rows in [(0, 1), (1, 1), (2, 1), (3, 1), (4, 0), (0, 1)]:
            with pytest.raises(aotload.InputError, match=rf"as input {at}.*outside"):
                model(*usual[:at], torch.randn(rows, 3), *usual[at + 1 :])
        inputs = *usual[:4], torch.randn(1, 3)
        torch.testing.assert_close(model(*inputs), function(*inputs))


def test_a_result_never_views_more_than_its_input_holds(export) -> None:
    shapes = dict.fromkeys(range(3), Dim.AUTO), {1: Dim.AUTO}
    package = export(torch.Tensor.reshape_as, torch.ones(5, 5, 3), torch.ones(25, 3), shapes=shapes)
    for backend in BACKENDS:
        with pytest.raises(aotload.Error, match="a view reaches byte 100 of 4"):
            aotload.load(package, backend=backend)(torch.ones(1, 1, 1), torch.ones(25, 1))


def test_one_column_is_not_taken_from_the_next_row(export) -> None:
    def function(x, y):
        return x[0, 1] * 2, y[:, 0] + y[:, -1]

    shapes = {1: Dim("x")}, {1: Dim("y")}
    model = aotload.load(export(function, *torch.randn(2, 3, 5, 4), shapes=shapes))
    x, y = torch.randn(3, 2, 4), torch.randn(3, 1, 4)
    torch.testing.assert_close(model(x, y), function(x, y))
    with pytest.raises(aotload.InputError, match="outside"):
        model(y, x)


def test_the_maximum_of_nothing_is_refused(export) -> None:
    model = aotload.load(export(lambda x: x.argmax(0), torch.randn(4, 3), shapes=(ROWS,)))
    assert model(torch.randn(1, 3)).tolist() == [0] * 3
    with pytest.raises(aotload.InputError, match="of nothing"):
        model(torch.randn(0, 3))


def test_a_convolution_of_nothing_but_padding_is_refused(export) -> None:
    layer, shapes = nn.Conv1d(3, 3, 3, padding=2), ({2: Dim.AUTO},)
    with pytest.raises(aotload.Error, match="do not fit together"):
        aotload.load(export(layer, torch.randn(1, 3, 8), shapes=shapes))(torch.randn(1, 3, 0))


def test_a_failed_scatter_fails_the_call(export) -> None:
    x, index = torch.ones(4, 3), torch.zeros(4, 3).long()
    package = export(lambda x, at: x.scatter_reduce(1, at, x, "prod"), x, index)
    for backend in BACKENDS:
        model = aotload.load(package, backend=backend)
        with pytest.raises(aotload.Error):
            model(x, index + 3)
        torch.testing.assert_close(model(x, index), x)


def test_a_gemm_template_takes_one_row_and_never_crashes_on_none(export) -> None:
    linear, options = nn.Linear(64, 64), {"max_autotune_gemm_backends": "CPP"}
    options |= {"max_autotune": True, "freezing": True}
    model = aotload.load(export(linear, torch.randn(16, 64), shapes=(ROWS,), options=options))
    row = torch.randn(1, 64)
    torch.testing.assert_close(model(row), linear(row))
    with pytest.raises(aotload.InputError, match="crashes"):
        model(torch.randn(0, 64))


def test_a_graph_with_no_edges_runs_and_its_trial_leaves_no_trace(export) -> None:
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.message, self.calls = nn.Linear(8, 8), nn.Buffer(torch.zeros(16, 8))

        def forward(self, nodes, edges):
            self.calls.add_(1)
            messages = self.message(nodes[edges[0]] - nodes[edges[1]]).tanh()
            return nodes.index_add(0, edges[1], messages).amax(0) + self.calls[0]

    net, shapes = Net(), (ROWS, {1: Dim("edges")})
    package = export(net, torch.randn(5, 8), torch.randint(5, (2, 7)), shapes=shapes)
    for backend in BACKENDS:
        model = aotload.load(package, backend=backend)
        net.calls.zero_()
        for nodes, edges in [(3, 0), (1, 0), (4, 0), (2, 1)]:
            inputs = torch.randn(nodes, 8), torch.randint(nodes, (2, edges))
            torch.testing.assert_close(model(*inputs), net(*inputs))


def test_a_bound_that_the_compiler_has_raised_can_be_lifted(export, binary, tmp_path) -> None:
    linear = nn.Linear(1, 8, bias=False)
    package = export(linear, torch.randn(32, 1), shapes=({0: Dim.AUTO},))
    water, recorded = torch.randn(3, 1), aotload.load(package).inputs[0].shape[0]
    assert recorded.start > 3
    with pytest.raises(aotload.InputError, match=rf"{recorded.start} or more.*allow_small_sizes"):
        aotload.load(package)(water)
    model = aotload.load(package, allow_small_sizes=True)
    torch.testing.assert_close(model(water), linear(water))
    with pytest.raises(aotload.InputError, match=r"takes float32 \[0 or more, 1\]"):
        model(torch.randn(3, 2))

    safetensors.torch.save_file({"0": water}, tmp_path / "in")
    command = [binary, "run", package, "--inputs", tmp_path / "in", "--outputs", tmp_path / "out"]
    assert b"--allow-small-sizes" in subprocess.run(command, capture_output=True).stderr
    subprocess.run([*command, "--allow-small-sizes"], check=True)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out")["0"], linear(water))


def test_a_lifted_bound_keeps_the_fences(export) -> None:
    package = export(lambda x: x[4] * 2, torch.randn(9, 3), shapes=({0: Dim("n", min=5)},))
    with pytest.raises(aotload.InputError, match="outside"):
        aotload.load(package, allow_small_sizes=True)(torch.randn(4, 3))


def test_ids_and_their_mask_need_no_flag_and_a_square_is_not_taken_for_them(export) -> None:
    ids, sizes = torch.randint(9, (3, 5)), {0: Dim("batch"), 1: Dim("length")}
    package = export(lambda x, y: (x * y).sum(1), ids, ids.clone(), shapes=(sizes, sizes))
    for model in map(aotload.load, [package, bare(package)]):
        for shape in [(2, 7), (7, 2), (1, 4)]:
            ids, mask = torch.randint(9, shape), torch.randint(2, shape)
            torch.testing.assert_close(model(ids, mask), (ids * mask).sum(1))
        with pytest.raises(aotload.InputError):
            model(torch.randint(9, (2, 7)), torch.randint(2, (7, 2)))
    square = export(lambda x: x + x.T, torch.randint(9, (4, 4)), shapes=(ROWS | {1: ROWS[0]},))
    with pytest.raises(aotload.InputError):
        aotload.load(bare(square))(torch.randint(9, (3, 5)))


def test_a_call_that_is_refused_for_a_size_changes_nothing(export) -> None:
    def function(x, y):
        return x.add_(1).sort().values + y[1:]

    d = Dim("d")
    package = export(function, torch.randn(4), torch.randn(5), shapes=({0: d}, {0: d + 1}))
    for model in map(aotload.load, [package, bare(package)]):
        x = torch.zeros(4)
        if HAS_ASSERTS:
            model(x, torch.zeros(5))
        with pytest.raises(aotload.InputError):
            model(x, torch.zeros(9))
        assert x.tolist() == [int(HAS_ASSERTS)] * 4


def test_random_numbers_follow_torchs_seed_or_the_models(export) -> None:
    package, x = export(lambda x: x + torch.rand_like(x), torch.zeros(64)), torch.zeros(64)
    for backend in BACKENDS:
        model = aotload.load(package, backend=backend)
        runs = [(torch.manual_seed(seed), model(x), model(x))[1:] for seed in (1, 1, 2)]
        torch.testing.assert_close(runs[0], runs[1])
        assert not torch.equal(*runs[0]) and not torch.equal(runs[0][0], runs[2][0])
    seeded = [aotload.load(package, backend=it, seed=5)(x) for it in BACKENDS]
    torch.testing.assert_close(*seeded)


def test_a_bad_index_in_a_parallel_kernel_is_an_error_with_libtorch_too(export) -> None:
    table, ids = nn.Embedding(50, 256), torch.randint(50, (4096,))
    package = export(table, ids, options={"cpp.threads": 2})
    script = f"""
import aotload, pytest, torch
model = aotload.load({str(package)!r}, backend="libtorch", threads=2)
for at in (0, 4095):
    with pytest.raises(aotload.Error, match="out of bounds"):
        model(torch.zeros(4096).long().index_fill(0, torch.tensor(at), 50))
assert torch.equal(model(torch.ones(4096).long())[-1], model.get_constant("weight")[1])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tied_weights_come_from_the_embedding_or_are_refused(export, tmp_path) -> None:
    def llama(is_tied=True):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        sizes |= {"vocab_size": 64, "num_hidden_layers": 1, "initializer_range": 0.5}
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=is_tied, use_cache=False)
        return transformers.LlamaForCausalLM(config).eval()

    ids, other = torch.randint(64, (1, 5)), llama()
    package = export(llama(), ids)
    other.save_pretrained(tmp_path / "tied")
    llama(is_tied=False).save_pretrained(tmp_path / "untied")
    replaced = aotload.load(package)
    replaced.replace_weights(tmp_path / "tied")
    for model in (replaced, aotload.load(package, weights=tmp_path / "tied")):
        torch.testing.assert_close(model.loader.run([ids])[0], other(ids).logits, atol=1e-4, rtol=0)
    (tmp_path / "tied/config.json").unlink()
    for folder, phrase in [("tied", "they lack lm_head.weight"), ("untied", "two that differ")]:
        with pytest.raises(aotload.InputError, match=phrase):
            aotload.load(package, weights=tmp_path / folder)
        with pytest.raises(aotload.InputError, match=phrase):
            replaced.replace_weights(tmp_path / folder)
