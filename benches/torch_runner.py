"""torch's own runners, without the Python wrappers, which would add seconds of imports."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class Runner:
    def __init__(self, artifact: str, device: str = "cpu") -> None:
        runners: Any = torch._C._aoti
        self.device = device
        if artifact.endswith(".pt2"):
            self.runner = runners.AOTIModelPackageLoader(artifact, "model", False, 1, -1)
        elif device == "cpu":
            self.runner = runners.AOTIModelContainerRunnerCpu(artifact, 1)
        else:
            cubins = str(Path(artifact).resolve().parent)
            self.runner = runners.AOTIModelContainerRunnerCuda(artifact, 1, device, cubins)

    def logits_after(self, tokens: list[int], position: int) -> Tensor:
        """A static export takes one token a call."""
        while True:
            inputs = ([tokens], range(position, position + len(tokens)))
            tensors = [torch.tensor(it, dtype=torch.int32, device=self.device) for it in inputs]
            logits: Tensor = self.runner.run(tensors)[0]
            taken = logits.shape[1]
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
