"""OpenAI's own client, and Prometheus's parser, against the real server on loopback."""

import contextlib
import json
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

DEMO = Path(__file__).resolve().parents[2] / "fixtures/demo/stories.pt2"
CHAT = {"model": "stories", "messages": [{"role": "user", "content": "Once"}], "seed": 3}
TEXT = {"model": "stories", "prompt": "Once upon a time", "seed": 3}


@contextlib.contextmanager
def serving(binary, *arguments):
    command = [binary, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stderr.readline().split()[-1]
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="module")
def address(binary: str) -> Iterator[str]:
    with serving(binary, DEMO, "--api-key", "key") as url:
        yield url


@pytest.fixture(scope="module")
def client(address: str) -> openai.OpenAI:
    """Its strict mode checks each response against OpenAI's schema."""
    return openai.OpenAI(base_url=f"{address}/v1", api_key="key", _strict_response_validation=True)


def test_a_chat_is_the_same_streamed_or_not(client: openai.OpenAI) -> None:
    whole = client.chat.completions.create(**CHAT, max_completion_tokens=12)
    (choice,) = whole.choices
    assert (choice.finish_reason, whole.usage.completion_tokens) == ("length", 12)
    usage = {"include_usage": True}
    with client.chat.completions.stream(**CHAT, max_tokens=12, stream_options=usage) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        final = stream.current_completion_snapshot
    assert len(pieces) > 5 and "".join(pieces) == choice.message.content
    assert (final.choices[0].finish_reason, final.usage) == ("length", whole.usage)


def test_a_completion_is_the_same_streamed_or_not_and_stops(client: openai.OpenAI) -> None:
    text = client.completions.create(**TEXT, max_tokens=200).choices[0].text
    assert text.endswith("The end.")
    (stopped,) = client.completions.create(**TEXT, max_tokens=200, stop=["amed"]).choices
    assert (stopped.text, stopped.finish_reason) == (text.split("amed")[0], "stop")
    # OpenAI's schema has no place for the null finish_reason that its own chunks have.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="key")
    chunks = [
        it.choices[0]
        for it in lenient.completions.create(**TEXT, max_tokens=200, stop="amed", stream=True)
    ]
    assert ("".join(it.text for it in chunks), chunks[-1].finish_reason) == (stopped.text, "stop")
    assert client.completions.create(**TEXT | {"seed": -4}, max_tokens=200).choices[0].text != text


def test_a_bias_steers_the_answer(client: openai.OpenAI) -> None:
    answer = client.completions.create(**TEXT, logit_bias={"1": 100})
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("", 1)


def test_the_model_is_listed(client: openai.OpenAI) -> None:
    assert [it.id for it in client.models.list()] == [client.models.retrieve("stories").id]


def test_errors_become_the_clients_own(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**CHAT, n=200)
    assert refusal.value.param == "n"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="stories", prompt="x" * 300, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("a/b")


def test_prometheus_reads_the_metrics(client: openai.OpenAI, address: str) -> None:
    client.completions.create(**TEXT)
    request = urllib.request.Request(f"{address}/metrics", headers={"Authorization": "Bearer key"})
    with urllib.request.urlopen(request) as response:
        families = text_string_to_metric_families(response.read().decode())
        values = {
            (it.name, *it.labels.values()): it.value for all in families for it in all.samples
        }
    assert values["aotload_tokens_total", "generated"] >= 16
    assert values["aotload_host_bytes", "private"] > values["aotload_working_bytes", "peak"] > 0


class Decoder(torch.nn.Module):
    """It has a language model's cache and positions, and takes embeddings."""

    def __init__(self):
        super().__init__()
        self.k_cache = torch.nn.Buffer(torch.zeros(1, 1, 8, 2))

    def forward(self, embeddings, positions):
        self.k_cache[0, 0, positions] = embeddings[0]
        return self.k_cache.sum(2)


def test_a_decoder_that_takes_embeddings_is_served_on_tensors(binary, tmp_path):
    program = torch.export.export(Decoder(), (torch.ones(1, 2, 2), torch.arange(2)))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "decoder.pt2"))
    inputs = [
        {"name": "INPUT__0", "datatype": "FP32", "shape": [1, 2, 2], "data": [1, 2, 3, 4]},
        {"name": "INPUT__1", "datatype": "INT64", "shape": [2], "data": [0, 5]},
    ]
    with serving(binary, tmp_path) as address:
        body = json.dumps({"inputs": inputs}).encode()
        answer = json.load(urllib.request.urlopen(f"{address}/v2/models/decoder/infer", body))
    assert answer["outputs"][0]["data"] == [4, 6]
