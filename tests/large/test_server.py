"""The server's memory, with real models."""

import json
import random
import struct
import sys
import tempfile
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from commands import AOTLOAD, ROOT, on_simulator
from measured_files import llama_shape_for_cuda, made, package_of
from servers import serving

MIB = 1 << 20
TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def models(folder):
    repository = folder / "repository"
    made(repository, sys.executable, ROOT / "tests/serving/export_models.py", repository)
    stock = {name: repository / name / "1/model.pt2" for name in ("minilm", "resnet")}
    return stock | {"smol": package_of(folder, "smol", "int8")}


@pytest.fixture
def scratch(folder):
    """Not in the temporary folder, which may be in memory."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        yield Path(name)


def link(link: Path, target: Path) -> None:
    """By a rename, so that there is always a file."""
    with tempfile.TemporaryDirectory(dir=link.parent, prefix=".") as aside:
        (Path(aside) / "new").symlink_to(target.resolve())
        (Path(aside) / "new").rename(link)


def embedding_request(rows: int, length: int) -> Any:
    tensor = {"shape": [rows, length], "datatype": "INT64"}
    values = {"input_ids": range(1000, 1000 + rows * length), "attention_mask": [1] * rows * length}
    return {"inputs": [tensor | {"name": name, "data": list(it)} for name, it in values.items()]}


def test_ten_models_in_a_budget_for_three(models, scratch):
    """Each answer must be the model's first. A file is replaced by a copy of itself."""
    package, minilm = models["smol"], models["minilm"]
    names, budget = [f"m{number}" for number in range(10)], 800 * MIB
    (copies := scratch / ".copies").mkdir()
    files = {
        name: [it, copies / name[1:]] for name, it in zip(names, [package, minilm] * 5, strict=True)
    }
    for name, (original, copy) in files.items():
        copy.write_bytes(original.read_bytes())
        link(scratch / f"{name}.pt2", copy)

    def request(name: str) -> tuple[str, Any]:
        if files[name][0] == minilm:
            return f"/v2/models/{name}/infer", embedding_request(2, 4)
        return TEXT, {"model": name, "prompt": "Paris is", "max_tokens": 2, "seed": 1}

    def answer(name: str) -> Any:
        whole = server.ask(*request(name))
        return whole.get("outputs") or whole["choices"]

    def client(number: int) -> bool:
        draw = random.Random(number)
        (name,), action = draw.choices(names, [9, 9, 2, *[1] * 7]), draw.random()
        if action < 0.02:
            link(scratch / f"{name}.pt2", draw.choice(files[name]))
        elif action < 0.1 and (asked := request(name))[0] == TEXT:
            server.open(TEXT, asked[1] | {"stream": True, "max_tokens": 500}).close()
        return bool(answer(name) == expected[name])

    flags = ("--memory", budget, "--kv-memory", "16MiB", "--reserve", "48MiB")
    with serving(AOTLOAD, "serve", scratch, *flags) as server, ThreadPoolExecutor(5) as clients:
        expected, right, private = {name: answer(name) for name in names}, 0, []
        for start in range(0, 2000, 250):
            right += sum(clients.map(client, range(start, start + 250)))
            server.unload(*names)
            private.append(server.kernel_count("RssAnon") / MIB)
        peak, loads = server.kernel_count("VmHWM"), server.metric("model_loads_total")
    assert right == 2000 and loads > 100
    assert peak <= budget
    assert private[-1] < private[1] + 4


def images(count, *, binary):
    values = [0.12345678] * (count * 3 * 224 * 224)
    tensor = {"name": "INPUT__0", "shape": [count, 3, 224, 224], "datatype": "FP32"}
    tail = struct.pack("f", values[0]) * len(values) if binary else b""
    data = {"parameters": {"binary_data_size": len(tail)}} if binary else {"data": values}
    head = json.dumps({"inputs": [tensor | data]}).encode()
    return "/v2/models/net/infer", head + tail, {"Inference-Header-Content-Length": f"{len(head)}"}


def chat(count):
    messages = [{"role": "user", "content": f"{count} is a word. " * 5}] * count
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 1}


@pytest.mark.parametrize(
    ("model", "make_request", "statuses"),
    [
        ("resnet", lambda it: images(it, binary=True), {1: 200, 10: 200, 200: 413}),
        ("resnet", lambda it: images(it, binary=False), {1: 200, 10: 200, 60: 413}),
        ("smol", chat, {4: 200, 40: 200, 4000: 400, 40000: 413}),
    ],
    ids=["bytes", "JSON", "messages"],
)
def test_large_requests_stay_within_the_budget(models, model, make_request, statuses):
    flags = ("--served-model-name", "net", "--memory", 1024 * MIB)
    with serving(AOTLOAD, "serve", models[model], *flags) as server:
        for count, expected in statuses.items():
            try:
                response = server.open(*make_request(count))
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                assert response.status == expected
        assert server.kernel_count("VmHWM") <= 1024 * MIB


@pytest.mark.parametrize("flags", [(), ("--device-memory", "23GiB")])
def test_two_16_gb_models_take_turns_on_a_simulated_gpu(folder, scratch, flags):
    """The simulator drops the copies, so that it needs no RAM. A call would take it minutes."""
    artifact, counts = llama_shape_for_cuda(folder, tenth=False), scratch / "counts.json"
    for name in "ab":
        link(scratch / f"{name}.so", artifact)
    model = {"type": "BPE", "vocab": {f"t{it}": it for it in range(128256)}, "merges": []}
    (scratch / "tokenizer.json").write_text(json.dumps({"model": model}))
    card = on_simulator("--bus", "free", "--report", counts)
    with serving(*card, AOTLOAD, "serve", scratch, *flags) as server:
        for name in "abab":
            server.ask(f"/v2/repository/models/{name}/load", {})
        assert server.kernel_count("VmHWM") < 256 * MIB
    seen, size = json.loads(counts.read_text()), artifact.stat().st_size
    assert seen["peak_bytes"][0] < 1.1 * size and round(seen["uploaded_bytes"] / size) == 4
    assert not seen["violations"] and not seen["live"]
