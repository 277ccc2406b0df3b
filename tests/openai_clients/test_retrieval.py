"""Embeddings and rankings, against sentence-transformers."""

import json
import os
import re
import resource
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import langchain_openai
import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

ROOT = Path(__file__).resolve().parents[2]
MINILM, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDERS = [MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
GUIDE = (ROOT / "docs/guide.md").read_text()
TEXTS = [
    "",
    " Hi\r\n",
    "Zürich, 北京 and 🙂",
    "a [SEP] b",
    *(GUIDE[:it] for it in (30, 50, 90, 700)),
]
MIB = 1 << 20


def post(url, body, **headers):
    """The status and the answer."""
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as refusal:
        print(answer := json.load(refusal))
        return refusal.status, answer


def embed(url, model, texts, **more):
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    return [it.embedding for it in client.embeddings.create(model=model, input=texts, **more).data]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def url(serving):
    with serving(*EMBEDDERS, RANKER) as (url, _):
        yield url


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_are_the_librarys_alone_and_in_any_batch(url, name):
    reference = SentenceTransformer(name, device="cpu")
    expected = reference.encode(TEXTS)
    assert_close([embed(url, name, it)[0] for it in TEXTS], expected)
    assert_close(embed(url, name, TEXTS, encoding_format="float"), expected)
    with ThreadPoolExecutor(len(TEXTS)) as clients:
        assert_close(
            [it for (it,) in clients.map(lambda it: embed(url, name, it), TEXTS)], expected
        )
    assert_close(embed(url, name, reference.tokenizer(TEXTS).input_ids), expected)

    for long in (GUIDE, reference.tokenizer(GUIDE).input_ids):
        with pytest.raises(openai.BadRequestError, match=f"{reference.max_seq_length} tokens"):
            embed(url, name, [long])
        cut = embed(url, name, [long], extra_body={"truncate": True})
        assert_close(cut, reference.encode([GUIDE]))


def test_scores_are_the_librarys_alone_and_in_any_batch(url):
    reference = CrossEncoder(RANKER, device="cpu")

    def rank(query, documents, **more):
        status, answer = post(f"{url}/rerank", {"query": query, "documents": documents} | more)
        assert status == 200, answer
        scores = [it["relevance_score"] for it in answer["results"]]
        assert scores == sorted(scores, reverse=True)
        assert_close(
            scores, reference.predict([(query, it["document"]["text"]) for it in answer["results"]])
        )
        return [it["index"] for it in answer["results"]]

    order = rank("How do I run a model?", TEXTS[1:])
    assert sorted(order) == list(range(len(TEXTS) - 1))
    assert rank("How do I run a model?", [{"text": it} for it in TEXTS[1:]], top_n=2) == order[:2]
    assert all(rank("Zürich", [it]) == [0] for it in TEXTS[1:])
    rank(GUIDE[:5000], ["Hi", GUIDE[100:4000], GUIDE], truncate_prompt_tokens=-1)


@pytest.mark.parametrize(
    ("route", "body", "phrase"),
    [
        ("embeddings", {"input": []}, "from 1 to 2048"),
        ("embeddings", {"input": ["a"] * 2049}, "from 1 to 2048"),
        ("embeddings", {"input": ["a", [1]]}, "a list of either"),
        ("embeddings", {"input": [101, 30522, 102]}, "has the token 30522"),
        ("embeddings", {"input": [9906, 1917]}, "the model's own"),
        ("embeddings", {"input": "a", "dimensions": 64}, "gives 384"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "no room"),
        ("embeddings", {"input": "a", "model": RANKER}, "/v1/rerank serves"),
        (
            "rerank",
            {"query": "a", "documents": ["b", GUIDE], "model": RANKER},
            "documents[1] takes",
        ),
        ("rerank", {"query": "a", "documents": [1], "model": RANKER}, "must be a string"),
        ("responses", {"input": "a"}, "/v1/embeddings serves"),
    ],
)
def test_a_wrong_request_is_told_why(url, route, body, phrase):
    status, answer = post(f"{url}/{route}", {"model": MINILM} | body)
    assert status == 400 and phrase in answer["error"]["message"], answer


def test_langchain_gets_the_same_embedding(url):
    options = {"base_url": url, "api_key": "none", "check_embedding_ctx_length": False}
    found = langchain_openai.OpenAIEmbeddings(model=MINILM, **options).embed_documents(TEXTS[1:])
    assert_close(found, embed(url, MINILM, TEXTS[1:]))


@pytest.fixture
def built(tmp_path):
    """A small model with every pooling, a dense layer, lowering and a prompt."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM, do_lower_case=False)
    tokenizer.save_pretrained(tmp_path / "base")
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    parts = [modules.Transformer(str(tmp_path / "base"), do_lower_case=True)]
    parts += [modules.Pooling(32, modes), modules.Dense(6 * 32, 24), modules.Normalize()]
    prompts = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=parts, **prompts, truncate_dim=20).save(str(tmp_path / "model"))
    return tmp_path / "model"


def test_each_module_is_reproduced_or_refused(built, binary, serving):
    command = [binary, "export", built, "-o", built.with_suffix(".pt2")]
    subprocess.run(command, check=True)
    with serving(built.with_suffix(".pt2")) as (url, _):
        expected = SentenceTransformer(str(built), device="cpu").encode(TEXTS)
        assert_close(embed(url, "any", TEXTS), expected)
    listing = built / "modules.json"
    listing.write_text(re.sub(r'\.Dense"', '.LSTM"', listing.read_text()))
    assert re.search(
        r"module 2 is \S+LSTM", subprocess.run(command, capture_output=True, text=True).stderr
    )


def metric(url, name):
    with urllib.request.urlopen(url.replace("/v1", "/metrics")) as page:
        return sum(map(float, re.findall(rf"^aotload_{name}\S* (\S+)", page.read().decode(), re.M)))


def peak_bytes(server):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10
    )


def test_the_example_answers_from_the_manual_in_a_budget_too_small_for_its_models(serving):
    example = ROOT / "examples/ask_the_manual.py"
    command = re.search(r"aotload serve (.*?) --memory (\d+)MiB", example.read_text(), re.S)
    with serving(*command[1].replace("\\", " ").split(), "--memory", f"{command[2]}MiB") as (
        url,
        server,
    ):
        settings = os.environ | {"OPENAI_BASE_URL": url}
        question = "Which environment variable sets the folder of the cache?"
        answer = subprocess.check_output(
            [sys.executable, example, question], env=settings, text=True
        )
        assert "AOTLOAD_CACHE" in answer.partition("Sources:")[0], answer
        assert (
            metric(url, "model_evictions_total") > 0 and peak_bytes(server) <= int(command[2]) * MIB
        )


def test_the_routes_obey_the_limits_at_ten_times_the_usual_size_under_a_cap(serving, checkpoint):
    models = (MINILM, RANKER, checkpoint, "--dtype", "fp32")
    with serving(*models, "--memory", "1GiB", "--api-key", "key") as (url, server):
        # A model's addresses count twice here, though they take no memory.
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (1800 * MIB,) * 2)
        key = {"Authorization": "Bearer key"}

        def bodies(text, count=1):
            return {
                "embeddings": {"model": MINILM, "input": [text] * count, "truncate": True},
                "rerank": {
                    "model": RANKER,
                    "query": "a",
                    "documents": [text] * count,
                    "truncate": True,
                },
                "responses": {"model": checkpoint, "input": text * count, "max_output_tokens": 1},
            }

        def statuses(bodies, **headers):
            return [post(f"{url}/{route}", it, **headers)[0] for route, it in bodies.items()]

        small = bodies("a") | dict.fromkeys(["../v2/models/stats", "../v2/models/a/config"])
        assert statuses(small) == [401] * 5
        assert statuses(small, **key, Origin="https://example.com") == [403] * 5
        assert statuses(small, **key, Host="example.com") == [403] * 5
        assert statuses(bodies("a"), **key, **{"Content-Length": str(20 * MIB)}) == [413] * 3
        # A client usually sends a few dozen sentences, or one page.
        assert statuses(
            bodies("A sentence of a length that is rather usual in a text. ", 800), **key
        ) == [200, 200, 400]
        assert statuses(bodies("word " * 400_000), **key) == [200, 200, 400]
        assert statuses(bodies(" " * 2_000_000), **key)[:2] == [413] * 2
        assert statuses(bodies("a"), **key) == [200] * 3
        assert peak_bytes(server) <= 1024 * MIB
