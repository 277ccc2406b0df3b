"""Checks the server's memory with real models, against the project's targets."""

import argparse
import json
import random
import struct
import sys
import tempfile
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from commands import AOTLOAD, on_simulator
from servers import Server, serving

MIB = 1 << 20
TEXT = "/v1/completions"


def link(link: Path, target: Path) -> None:
    """By a rename, so that there is always a file."""
    with tempfile.TemporaryDirectory(dir=link.parent, prefix=".") as aside:
        (Path(aside) / "new").symlink_to(target.resolve())
        (Path(aside) / "new").rename(link)


def embedding_request(rows: int, length: int) -> Any:
    tensor = {"shape": [rows, length], "datatype": "INT64"}
    values = {"input_ids": range(1000, 1000 + rows * length), "attention_mask": [1] * rows * length}
    return {"inputs": [tensor | {"name": name, "data": list(it)} for name, it in values.items()]}


def soak(aotload: str, package: Path, minilm: Path, folder: Path) -> bool:
    """Each answer must be the model's first. A file is replaced by a copy of itself."""
    names, budget = [f"m{number}" for number in range(10)], 800 * MIB
    (copies := folder / ".copies").mkdir()
    files = {
        name: [it, copies / name[1:]] for name, it in zip(names, [package, minilm] * 5, strict=True)
    }
    for name, (original, copy) in files.items():
        copy.write_bytes(original.read_bytes())
        link(folder / f"{name}.pt2", copy)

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
            link(folder / f"{name}.pt2", draw.choice(files[name]))
        elif action < 0.1 and (asked := request(name))[0] == TEXT:
            server.open(TEXT, asked[1] | {"stream": True, "max_tokens": 500}).close()
        loaded.append(server.metric("model_loaded"))
        return bool(answer(name) == expected[name])

    flags = ("--memory", budget, "--kv-memory", "16MiB", "--reserve", "48MiB")
    with serving(aotload, "serve", folder, *flags) as server, ThreadPoolExecutor(5) as clients:
        expected, right, private = {name: answer(name) for name in names}, 0, []
        loaded: list[float] = []
        for start in range(0, 2000, 250):
            right += sum(clients.map(client, range(start, start + 250)))
            server.unload(*names)
            private.append(server.kernel_count("RssAnon") / MIB)
        peak, loads = server.kernel_count("VmHWM"), server.metric("model_loads_total")
    print(f"{right} of 2000 answers right, {loads:.0f} loads, at most {max(loaded):.0f} loaded")
    print(f"resident peak: {peak / MIB:.0f} of {budget / MIB:.0f} MiB")
    print("private MiB with nothing loaded, every 250 requests:", *(f"{it:.1f}" for it in private))
    return right == 2000 and peak <= budget and private[-1] < private[1] + 4


def sizes(aotload: str, package: Path, resnet: Path) -> bool:
    """Each request goes to a fresh server, after a small one that has brought in the weights."""

    def images(count: int, *, binary: bool) -> tuple[str, bytes, dict[str, str]]:
        values = [0.12345678] * (count * 3 * 224 * 224)
        tensor = {"name": "INPUT__0", "shape": [count, 3, 224, 224], "datatype": "FP32"}
        tail = struct.pack("f", values[0]) * len(values) if binary else b""
        data = {"parameters": {"binary_data_size": len(tail)}} if binary else {"data": values}
        head = json.dumps({"inputs": [tensor | data]}).encode()
        return (
            "/v2/models/net/infer",
            head + tail,
            {"Inference-Header-Content-Length": f"{len(head)}"},
        )

    def chat(count: int) -> tuple[str, bytes, dict[str, str]]:
        messages = [{"role": "user", "content": f"{count} is a word. " * 5}] * count
        return (
            "/v1/chat/completions",
            json.dumps({"messages": messages, "max_tokens": 1}).encode(),
            {},
        )

    cases = [
        *((f"{n} images as bytes", resnet, images(n, binary=True)) for n in (1, 10, 200)),
        *((f"{n} images as JSON", resnet, images(n, binary=False)) for n in (1, 10, 60)),
        *((f"{n} messages", package, chat(n)) for n in (4, 40, 4000, 40000)),
    ]
    budget, is_within = 1024 * MIB, True
    print("| Request | Body, MiB | Status | Time, s | Resident peak, MiB |\n" + "|---" * 5 + "|")
    for label, model, (path, body, headers) in cases:
        with serving(
            aotload, "serve", model, "--served-model-name", "net", "--memory", budget
        ) as it:
            it.open(*(images(1, binary=True) if model == resnet else chat(1))).close()
            started = time.perf_counter()
            status, seconds = status_of(it, path, body, headers), time.perf_counter() - started
            peak = it.kernel_count("VmHWM")
        is_within &= peak <= budget
        print(
            f"| {label} | {len(body) / MIB:.2f} | {status} | {seconds:.2f} | {peak / MIB:.0f} |",
            flush=True,
        )
    return is_within


def status_of(server: Server, path: str, body: bytes, headers: dict[str, str]) -> int:
    try:
        with server.open(path, body, headers) as response:
            return int(response.status)
    except urllib.error.HTTPError as refusal:
        return refusal.code


def turns(aotload: str, artifact: Path, folder: Path) -> bool:
    """The simulator drops the copies and skips the kernels, so only its counts mean something."""
    for name in "ab":
        link(folder / f"{name}.so", artifact)
    for cubin in artifact.parent.glob("*.cubin"):
        link(folder / cubin.name, cubin)
    model = {"type": "BPE", "vocab": {f"t{it}": it for it in range(128256)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    size, is_met = artifact.stat().st_size, True
    for flags in ((), ("--device-memory", "23GiB")):
        counts = folder / "counts.json"
        card = on_simulator("--bus", "free", "--kernels", "skip", "--report", counts)
        with serving(*card, aotload, "serve", folder, *flags) as server:
            for name in "abab":
                server.ask(TEXT, {"model": name, "prompt": [1, 2], "max_tokens": 1})
            host = server.kernel_count("VmHWM")
        seen = json.loads(counts.read_text())
        device, copies = seen["peak_bytes"][0], seen["uploaded_bytes"] / size
        print(
            f"{' '.join(flags) or 'No budget'}: {copies:.2f} uploads of {size / MIB:.0f} MiB,",
            end=" ",
        )
        print(f"device peak {device / MIB:.0f} MiB, host peak {host / MIB:.0f} MiB")
        is_met &= device < 1.1 * size and round(copies) == 4 and host < 256 * MIB
        is_met &= not seen["violations"] and not seen["live"]
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aotload", default=AOTLOAD)
    checks = parser.add_subparsers(dest="check", required=True)
    for name in ("soak", "sizes"):
        check = checks.add_parser(name)
        check.add_argument("package", type=Path, help="SmolLM2-135M in format 2 and int8")
        check.add_argument("repository", type=Path, help="from tests/serving/export_models.py")
    checks.add_parser("turns").add_argument("artifact", type=Path, help="a 16 GB .so for CUDA")
    given = parser.parse_args()
    # Not in the temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=".") as name:
        if given.check == "turns":
            return int(not turns(given.aotload, given.artifact, Path(name)))
        minilm, resnet = (given.repository / it / "1/model.pt2" for it in ("minilm", "resnet"))
        if given.check == "soak":
            return int(not soak(given.aotload, given.package, minilm, Path(name)))
        return int(not sizes(given.aotload, given.package, resnet))


if __name__ == "__main__":
    sys.exit(main())
