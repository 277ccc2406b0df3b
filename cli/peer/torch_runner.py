"""torch's own runners, without the Python wrappers, which would add seconds of imports.

As a program, it is torch's side of `aotload bench` and `aotload run`, which hold a copy of this
file. `cli/src/bench/protocol.rs` and `cli/src/tensors/peer.rs` describe the JSON that it speaks.
"""

import importlib
import io
import json
import statistics
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def load_package(path: str, model: str, device: str) -> Any:
    """torch's loader leaves torchvision's operators and pickled weights to its caller."""
    with zipfile.ZipFile(path) as package:
        names = [it for it in package.namelist() if it.endswith(".json")]
        lists = {it: package.read(it) for it in names if f"/aotinductor/{model}/" in it}
        if any(b'"torchvision::' in text for text in lists.values()):
            importlib.import_module("torchvision")
        runners: Any = torch._C._aoti
        loader = runners.AOTIModelPackageLoader(path, model, False, 1, -1)
        for name in (it for it in lists if it.endswith("/weights_config.json")):
            folder, weights = name.split("/aotinductor/")[0] + "/weights/", {}
            for key, (file, *view) in json.loads(lists[name]).items():
                saved = io.BytesIO(package.read(folder + file))
                whole = torch.load(saved, device, weights_only=True)
                weights[key] = whole.as_strided(*view).clone()
            loader.load_constants(weights, False, True, False)
    return loader


class Runner:
    def __init__(self, artifact: str, device: str = "cpu", model: str | None = None) -> None:
        runners: Any = torch._C._aoti
        self.device, self.index_type, self.gives_last_logits = device, torch.int32, False
        if zipfile.is_zipfile(artifact):
            self.runner = load_package(artifact, model or "model", device)
            self.gives_last_logits = "aotload.format_version" in self.runner.get_metadata()
        elif device == "cpu":
            self.runner = runners.AOTIModelContainerRunnerCpu(artifact, 1)
        else:
            cubins = str(Path(artifact).resolve().parent)
            self.runner = runners.AOTIModelContainerRunnerCuda(artifact, 1, device, cubins)

    def logits_after(self, tokens: list[int], position: int) -> Tensor:
        """A static export takes one token a call."""
        while True:
            inputs = ([tokens], range(position, position + len(tokens)))
            tensors = [torch.tensor(it, dtype=self.index_type, device=self.device) for it in inputs]
            logits: Tensor = self.runner.run(tensors)[0]
            taken = len(tokens) if self.gives_last_logits else logits.shape[1]
            if taken == len(tokens):
                return logits[0, -1]
            tokens, position = tokens[taken:], position + taken

    def greedy(self, prompt: list[int], count: int) -> Iterator[tuple[int, float]]:
        """Each new token, with the seconds that it took."""
        unseen, position = prompt, 0
        for _ in range(count):
            started = time.perf_counter()
            token = int(self.logits_after(unseen, position).argmax())
            yield token, time.perf_counter() - started
            unseen, position = [token], position + len(unseen)


def decode_rate(seconds: list[float]) -> float:
    """The first token is the prompt's, so it does not count."""
    return (len(seconds) - 1) / sum(seconds[1:])


def tell(event: str, *, wait: bool = False, **fields: Any) -> None:
    print("\naotload-bench " + json.dumps({"event": event, **fields}), flush=True)
    if wait and not sys.stdin.readline():
        sys.exit(1)


def free_device_bytes(device: str) -> int:
    if device == "cpu":
        return 0
    torch.cuda.synchronize(device)
    return torch.cuda.mem_get_info(device)[0]


def read(staged: dict[str, Any]) -> Tensor:
    dtype, content = getattr(torch, staged["dtype"]), bytearray(Path(staged["file"]).read_bytes())
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.reshape(staged["shape"])


def inputs_of(job: dict[str, Any]) -> list[Tensor]:
    def laid_out(staged: dict[str, Any]) -> Tensor:
        values, device = read(staged), job["device"] if staged["on_gpu"] else "cpu"
        place = torch.empty_strided(
            values.shape, staged["strides"], dtype=values.dtype, device=device
        )
        return place.copy_(values)

    return [laid_out(it) for it in job["inputs"]]


def difference(staged: dict[str, Any] | None, theirs: Tensor | None) -> dict[str, Any]:
    same = {"largest": 0, "relative": 0}
    if staged is None or theirs is None:
        are_both = staged is None and theirs is None
        return same if are_both else {"remark": "only one of the two is None"}
    ours, theirs = read(staged), theirs.cpu()
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return {
            "remark": f"torch's is {str(theirs.dtype).removeprefix('torch.')} {list(theirs.shape)}"
        }
    if not (theirs.is_floating_point() or theirs.is_complex()):
        count = int((ours != theirs).sum())
        return {"remark": f"{count} of its elements are others"} if count else same
    ours, theirs = (
        it.to(torch.cdouble if it.is_complex() else torch.double) for it in (ours, theirs)
    )
    gaps = (ours - theirs).abs()[(ours != theirs) & ~(ours.isnan() & theirs.isnan())]
    if not gaps.isfinite().all():
        return {"remark": "it is NaN or infinite in other places"}
    if not gaps.numel():
        return same
    gap, largest = float(gaps.max()), float(theirs.abs().nan_to_num(0, 0).max())
    return {"largest": gap, "relative": gap / (largest or 1)}


def compare(job: dict[str, Any]) -> None:
    runner, inputs = Runner(job["artifact"], job["device"], job["model"]).runner, inputs_of(job)
    torch.manual_seed(job["seed"])
    pairs = zip(job["outputs"], runner.run(inputs), strict=True)
    tell(
        "compared", version=f"torch {torch.__version__}", outputs=[difference(*it) for it in pairs]
    )


def time_calls(runner: Runner, inputs: list[Tensor]) -> dict[str, float]:
    seconds: list[float] = []
    total = 0.0
    while len(seconds) < 6 or total < seconds[0] + 1:
        started = time.perf_counter()
        runner.runner.run(inputs)
        if runner.device != "cpu":
            torch.cuda.synchronize(runner.device)
        seconds.append(time.perf_counter() - started)
        total += seconds[-1]
    return {"first_call_seconds": seconds[0], "call_seconds": statistics.median_high(seconds[1:])}


def sample(job: dict[str, Any]) -> None:
    device, prompt = job["device"], job["prompt"]
    tell("started")
    started = time.perf_counter()
    if device != "cpu":
        torch.cuda.set_device(device)
    free_at_first = free_device_bytes(device)
    runner = Runner(job["artifact"], device, job["model"])
    runner.index_type = torch.int64 if job["takes_int64"] else torch.int32
    change = free_at_first - free_device_bytes(device)
    figures = {"load_seconds": time.perf_counter() - started}
    if device != "cpu":
        figures["load_device_change_bytes"] = change
    tell("loaded", wait=True, figures=figures, version=f"torch {torch.__version__}")

    figures = {} if job["inputs"] is None else time_calls(runner, inputs_of(job))
    if job["new_tokens"]:
        tokens = runner.greedy(prompt, job["new_tokens"])
        times = [next(tokens)[1]]
        tell("first_token")
        times += [seconds for _, seconds in tokens]
        figures["first_token_seconds"] = times[0]
        figures["prefill_tokens_per_second"] = len(prompt) / next(runner.greedy(prompt, 1))[1]
        if len(times) > 1:
            figures["decode_tokens_per_second"] = decode_rate(times)
    tell("finished", wait=True, figures=figures)


def main() -> None:
    job = json.loads(sys.argv[1])
    if job["threads"]:
        torch.set_num_threads(job["threads"])
    operators: Any = torch.ops
    for library in job["op_libraries"]:
        operators.load_library(library)
    (compare if "outputs" in job else sample)(job)


if __name__ == "__main__":
    main()
