"""Embedding over HTTP beside two libraries in one process, and Triton's dynamic batching."""

import http.client
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from commands import AOTLOAD, ROOT
from measured_files import made
from samples import Sample
from servers import Server, serving

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, CLIENTS, LIBRARY_BATCH = 1000, 8, 32
TRITON_CLIENTS, TRITON_CALLS, TRITON_TOKENS = 16, 640, 16


def sentences() -> list[str]:
    """Drawn from the manual. No side caches anything."""
    manual = " ".join(it.read_text() for it in sorted((ROOT / "docs").glob("*.md")))
    found = re.findall(r"[A-Z][^.|#]{10,300}\. ", " ".join(manual.split()))
    return random.Random(0).choices(found, k=SENTENCES)


def rate(count: int, work: Callable[[], object]) -> float:
    time.sleep(0.3)  # the last side's threads spin for a while
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def send_all(server: Server, path: str, bodies: Sequence[object], clients: int) -> None:
    """Each client has one connection, and sends its next request when it has an answer."""

    def send(share: Sequence[object]) -> None:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        for body in share:
            connection.request("POST", path, json.dumps(body).encode())
            response = connection.getresponse()
            answer = response.read()
            assert response.status == 200, answer

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(send, [bodies[at::clients] for at in range(clients)]))


def with_onnx_runtime(tokenizer: Any) -> Callable[[list[str]], None]:
    """It batches by length, as sentence-transformers does."""
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = import_module("onnxruntime").InferenceSession(file)

    def embed(texts: list[str]) -> None:
        texts = sorted(texts, key=len)
        for at in range(0, len(texts), LIBRARY_BATCH):
            batch = dict(
                tokenizer(texts[at : at + LIBRARY_BATCH], padding=True, return_tensors="np")
            )
            sums = (session.run(None, batch)[0] * batch["attention_mask"][..., None]).sum(1)
            sums /= np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def embeddings(folder: Path, rounds: int) -> Iterator[Sample]:
    library = import_module("sentence_transformers").SentenceTransformer(MINILM)
    file, texts = folder / "minilm.pt2", sentences()
    made(file, AOTLOAD, "export", MINILM, "-o", file, "--python", sys.executable)
    peers: dict[str, Any] = {"sentence-transformers": library.encode}
    peers["ONNX Runtime"] = with_onnx_runtime(library.tokenizer)
    for embed in peers.values():
        embed(texts[:100])
    with serving(AOTLOAD, "serve", file) as server:
        for _ in range(rounds):
            rates = {name: rate(SENTENCES, partial(embed, texts)) for name, embed in peers.items()}
            for size in (25, 1):
                lists = (texts[at : at + size] for at in range(0, SENTENCES, size))
                bodies = [{"input": it, "encoding_format": "base64"} for it in lists]
                ours = rate(SENTENCES, partial(send_all, server, "/v1/embeddings", bodies, CLIENTS))
                for peer, theirs in rates.items():
                    yield Sample(f"{size} in a request", "sentences/s", peer, ours, theirs)


def batching(folder: Path, rounds: int) -> Iterator[Sample]:
    exported = folder / "repository"
    made(exported / "minilm", sys.executable, ROOT / "tests/serving/export_models.py", exported)
    shape = {"datatype": "INT64", "shape": [1, TRITON_TOKENS]}
    tensors = {
        "input_ids": range(2000, 2000 + TRITON_TOKENS),
        "attention_mask": [1] * TRITON_TOKENS,
    }
    inputs = [{"name": name, "data": list(it)} | shape for name, it in tensors.items()]
    bodies = [{"inputs": inputs, "parameters": {"binary_data_output": True}}] * TRITON_CALLS
    with tempfile.TemporaryDirectory() as repository:
        for name, setting in {"merged": "dynamic_batching {}", "apart": ""}.items():
            (model := Path(repository, name)).mkdir()
            (model / "1").symlink_to(exported.resolve() / "minilm/1")
            (model / "config.pbtxt").write_text(f"max_batch_size: {TRITON_CLIENTS} {setting}")
        with serving(AOTLOAD, "serve", repository) as server:
            for turn in range(rounds + 1):
                paths = (f"/v2/models/{it}/infer" for it in ("merged", "apart"))
                work = (partial(send_all, server, it, bodies, TRITON_CLIENTS) for it in paths)
                rates = [rate(TRITON_CALLS, it) for it in work]
                if turn:  # the first loads both
                    yield Sample("Dynamic batching", "requests/s", "without it", *rates)


def samples(folder: Path, rounds: int) -> Iterator[Sample]:
    yield from embeddings(folder, rounds)
    yield from batching(folder, rounds)
