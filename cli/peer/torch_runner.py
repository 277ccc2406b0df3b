"""torch's own runners, without the Python wrappers, which would add seconds of imports.

As a program, it is torch's side of `aotload bench`, which holds a copy of this file. It takes and
prints the JSON that `cli/src/bench/protocol.rs` describes.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class Runner:
    def __init__(self, artifact: str, device: str = "cpu", model: str | None = None) -> None:
        runners: Any = torch._C._aoti
        self.device, self.index_type, self.gives_last_logits = device, torch.int32, False
        if artifact.endswith(".pt2"):
            self.runner = runners.AOTIModelPackageLoader(artifact, model or "model", False, 1, -1)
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


def sample(job: dict[str, Any]) -> None:
    device, prompt = job["device"], job["prompt"]
    if job["threads"]:
        torch.set_num_threads(job["threads"])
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

    figures = {}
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


if __name__ == "__main__":
    sample(json.loads(sys.argv[1]))
