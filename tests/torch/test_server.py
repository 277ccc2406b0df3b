"""OpenAI's own client, and Prometheus's parser, against the real server on loopback."""

import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

DEMO = Path(__file__).resolve().parents[2] / "fixtures/demo/stories.pt2"
CHAT = {"model": "stories", "messages": [{"role": "user", "content": "Once"}], "seed": 3}
TEXT = {"model": "stories", "prompt": "Once upon a time", "seed": 3}


@pytest.fixture(scope="module")
def address(binary: str) -> Iterator[str]:
    command = [binary, "serve", DEMO, "--port", "0", "--api-key", "key"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        yield server.stderr.readline().split()[-1]
        server.terminate()
    assert server.returncode == 0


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
