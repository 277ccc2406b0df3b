"""Triton's and KServe's own clients against the server, on real models. `run` exports those."""

import asyncio
import contextlib
import gzip
import os
import re
import resource
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import kserve
import numpy as np
import pytest
import tritonclient.http as triton
from kserve.protocol.rest import v2_datamodels
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

REPOSITORY = Path(os.environ["AOTLOAD_REPOSITORY"]).resolve()
TEXTS = dict(np.load(REPOSITORY / "minilm/example.npz"))
EMBEDDINGS = TEXTS.pop("embedding")
IMAGES, LOGITS = np.load(REPOSITORY / "resnet/example.npz").values()
MIB = 1 << 20


class Server(NamedTuple):
    address: str
    pid: int

    def client(self) -> triton.InferenceServerClient:
        return triton.InferenceServerClient(self.address, network_timeout=600)

    def get(self, path: str) -> bytes:
        with urllib.request.urlopen(f"http://{self.address}{path}") as response:
            return response.read()

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    command = [os.environ["AOTLOAD"], "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert "http://" in line, line
            yield Server(line.split("http://")[1].strip(), process.pid)
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serving(REPOSITORY) as server:
        yield server


def infer(
    server: Server, model: str, tensors: dict[str, np.ndarray], output: str, *, binary: bool = True
) -> np.ndarray:
    inputs = [
        triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)).set_data_from_numpy(
            it, binary
        )
        for name, it in tensors.items()
    ]
    wanted = [triton.InferRequestedOutput(output, binary)]
    with server.client() as client:
        return client.infer(model, inputs, outputs=wanted).as_numpy(output)


def assert_close(found: np.ndarray, torchs: np.ndarray) -> None:
    np.testing.assert_allclose(found, torchs, rtol=0, atol=1e-5 * abs(torchs).max())


@pytest.mark.parametrize("binary", [True, False])
def test_triton_gets_torchs_answers(server: Server, binary: bool) -> None:
    assert_close(infer(server, "minilm", TEXTS, "embedding", binary=binary), EMBEDDINGS)
    numbered = {f"INPUT__{at}": it[:1] for at, it in enumerate(TEXTS.values())}
    assert_close(infer(server, "minilm", numbered, "OUTPUT__0", binary=binary), EMBEDDINGS[:1])
    assert_close(infer(server, "resnet", {"INPUT__0": IMAGES}, "OUTPUT__0", binary=binary), LOGITS)


def test_triton_reads_the_metadata_and_steers_the_repository(server: Server) -> None:
    with server.client() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("minilm", "1")
        assert metadata["inputs"] == [
            {"name": name, "datatype": "INT64", "shape": [-1, -1]} for name in TEXTS
        ]
        assert metadata["outputs"] == [
            {"name": "embedding", "datatype": "FP32", "shape": [-1, 384]}
        ]
        client.unload_model("resnet")
        states = {it["name"]: it["state"] for it in client.get_model_repository_index()}
        assert states == {"minilm": "READY", "resnet": "UNAVAILABLE"}
        assert not client.is_model_ready("resnet") and not client.is_model_ready("absent")
        client.load_model("resnet")
        assert client.is_model_ready("resnet")


@pytest.mark.parametrize(
    ("wrong", "phrase"),
    [
        ({"input_ids": TEXTS["input_ids"] + 30522}, "out of bounds"),
        ({"input_ids": TEXTS["input_ids"] - (1 << 40)}, "out of bounds"),
        ({"input_ids": TEXTS["input_ids"].astype(np.int32)}, "takes int64"),
        ({"attention_mask": TEXTS["attention_mask"][:, :4]}, "to fit the other sizes"),
        (dict.fromkeys(TEXTS, np.ones((1, 513), np.int64)), "to 512"),
    ],
)
def test_a_bad_tensor_harms_nobody_else(server: Server, wrong: dict, phrase: str) -> None:
    with pytest.raises(InferenceServerException, match=phrase) as refusal:
        infer(server, "minilm", TEXTS | wrong, "embedding")
    assert refusal.value.status() == "400"
    assert_close(infer(server, "minilm", TEXTS, "embedding"), EMBEDDINGS)


@pytest.mark.parametrize("binary", [True, False])
def test_kserves_client_gets_torchs_answer(server: Server, binary: bool) -> None:
    inputs = [kserve.InferInput(name, list(it.shape), "INT64") for name, it in TEXTS.items()]
    for each in inputs:
        each.set_data_from_numpy(TEXTS[each.name], binary)
    request = kserve.InferRequest("minilm", inputs, "7", parameters={"binary_data_output": binary})

    async def ask(url: str) -> kserve.InferResponse:
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(url) and await client.is_server_ready(url)
            assert await client.is_model_ready(url, "minilm")
            return await client.infer(url, request, "minilm")

    response = asyncio.run(ask(f"http://{server.address}"))
    assert response.id == "7"
    assert_close(response.outputs[0].as_numpy(), EMBEDDINGS)


def test_the_replies_fit_kserves_data_models(server: Server) -> None:
    for path, model in {
        "/v2": v2_datamodels.ServerMetadataResponse,
        "/v2/health/live": v2_datamodels.ServerLiveResponse,
        "/v2/health/ready": v2_datamodels.ServerReadyResponse,
        "/v2/models/resnet": v2_datamodels.ModelMetadataResponse,
        "/v2/models/resnet/versions/1/ready": v2_datamodels.ModelReadyResponse,
    }.items():
        model.model_validate_json(server.get(path), strict=True)


def test_the_kernel_never_counts_more_than_the_budget(tmp_path: Path) -> None:
    """The six models have 550 MiB of weights, and a batch of 14 needs more than its reserve."""
    for copy in range(3):
        for name in ("minilm", "resnet"):
            (tmp_path / f"{name}{copy}.pt2").symlink_to(REPOSITORY / name / "1/model.pt2")

    def ask(number: int) -> None:
        if number % 2:
            assert_close(infer(server, f"minilm{number % 3}", TEXTS, "embedding"), EMBEDDINGS)
            return
        times = (7 if number == 8 else 1, 1, 1, 1)
        logits = infer(server, f"resnet{number % 3}", {"x__0": np.tile(IMAGES, times)}, "y__0")
        assert_close(logits, np.tile(LOGITS, times[:2]))

    with serving(tmp_path, "--memory", "500MiB") as server, ThreadPoolExecutor(3) as clients:
        list(clients.map(ask, range(18)))
        print(f"resident peak: {server.peak_bytes() / MIB:.0f} MiB")
        assert 200 * MIB < server.peak_bytes() <= 500 * MIB


def test_a_body_past_the_limit_is_refused_with_the_reason(server: Server) -> None:
    with pytest.raises(InferenceServerException, match="the body has over") as refusal:
        infer(server, "resnet", {"INPUT__0": np.tile(IMAGES, (60, 1, 1, 1))}, "OUTPUT__0")
    assert refusal.value.status() == "413"


CONFIG = """
name: "minilm"
backend: "pytorch"
platform: "torch_aoti"
max_batch_size: 4
dynamic_batching { preferred_batch_size: [ 3 ] max_queue_delay_microseconds: 60000000 }
input: [
  { name: "KWARGS[attention_mask]", data_type: TYPE_INT64, dims: [ -1 ] },
  { name: "KWARGS[input_ids]", data_type: TYPE_INT64, dims: [ -1 ] }
]
output: [ { name: "RESULT[embedding]", data_type: TYPE_FP32, dims: [ 384 ] } ]
instance_group [ { count: 2, kind: KIND_CPU } ]
"""


def test_a_repository_for_tritons_backend_batches_and_spares_a_bad_requests_neighbours(
    tmp_path: Path,
) -> None:
    (tmp_path / "minilm").mkdir()
    (tmp_path / "minilm/1").symlink_to(REPOSITORY / "minilm/1")
    (tmp_path / "minilm/config.pbtxt").write_text(CONFIG)

    def ask(row: int, shift: int = 0) -> np.ndarray:
        tensors = {f"KWARGS[{name}]": it[row : row + 1] for name, it in TEXTS.items()}
        tensors["KWARGS[input_ids]"] = tensors["KWARGS[input_ids]"] + shift
        return infer(server, "minilm", tensors, "RESULT[embedding]")

    with serving(tmp_path) as server, ThreadPoolExecutor(3) as clients, server.client() as client:
        assert_close(np.concatenate(list(clients.map(ask, range(3)))), EMBEDDINGS)
        (stats,) = client.get_inference_statistics("minilm")["model_stats"]
        assert (stats["inference_count"], stats["execution_count"]) == (3, 1)
        first, bad, last = clients.submit(ask, 0), clients.submit(ask, 1, 30522), ask(2)
        assert_close(np.concatenate([first.result(), last]), EMBEDDINGS[::2])
        assert "out of bounds" in str(bad.exception())
        config = client.get_model_config("minilm")
        assert config["dynamic_batching"]["preferred_batch_size"] == [3]
        assert config["output"][0]["dims"] == [384]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_bodies_are_compressed_both_ways(server: Server, coding: str) -> None:
    images = triton.InferInput("ARGS[0]", IMAGES.shape, "FP32").set_data_from_numpy(IMAGES)
    codings = {f"{it}_compression_algorithm": coding for it in ("request", "response")}
    with server.client() as client:
        assert_close(client.infer("resnet", [images], **codings).as_numpy("OUTPUT__0"), LOGITS)


def test_a_body_that_unpacks_to_ten_times_the_limit_is_refused_under_a_cap() -> None:
    with serving(REPOSITORY, "--memory", "1GiB") as server:
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (300 * MIB,) * 2)
        url = f"http://{server.address}/v2/models/resnet/infer"
        for body, status in [(gzip.compress(bytes(64 * MIB)) * 10, 413), (b"no gzip", 400)]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                urllib.request.urlopen(
                    urllib.request.Request(url, body, {"Content-Encoding": "gzip"})
                )
            assert refusal.value.status == status
        assert_close(infer(server, "minilm", TEXTS, "embedding"), EMBEDDINGS)
