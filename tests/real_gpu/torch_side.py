"""The steps that need torch. Each is a process of its own, which prints its result as JSON."""

import json
import select
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aotload_export.config import LlamaConfig
from random_weights import random_weights
from stock_llama import Llama, compile_llama, with_weights
from torch_runner import Runner, decode_rate

CONTEXT = 160
# Odd sizes, so that the file leaves constants misaligned, and biases, so that addmm is used.
SMALL = LlamaConfig(
    vocab_size=1001,
    dim=120,
    hidden_dim=333,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=30,
    attention_bias=True,
    mlp_bias=True,
)
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def small_model(artifact: str) -> Llama:
    """The same one every time. The artifact's name starts with the type."""
    torch.manual_seed(0)
    dtype = DTYPES[Path(artifact).name.split("-")[0]]
    # torch's fused attention needs heads whose width is a multiple of 8.
    config = replace(SMALL, head_dim=32) if "default-attention" in artifact else SMALL
    return with_weights(config, CONTEXT, random_weights(config, dtype))


def export(artifact: str) -> None:
    model, path = small_model(artifact).cuda(), Path(artifact)
    static, is_default = "static" in path.name, "default-attention" in path.name
    compile_llama(model, path, static=static, math_attention=not is_default)


def judge(logits_after: Callable[[list[int], int], Tensor], prompt: str, tokens: str) -> Any:
    """Feeds our tokens to torch, and measures how far below its best each lies, in epsilons."""
    unseen, position, gaps = json.loads(prompt), 0, []
    for token in json.loads(tokens):
        logits = logits_after(unseen, position).cpu()
        epsilon, logits = torch.finfo(logits.dtype).eps, logits.float()
        gap = (logits.max() - logits[token]) / logits.abs().max() / epsilon
        gaps.append(float(gap.nan_to_num(torch.inf)))
        unseen, position = [token], position + len(unseen)
    return {"agreed": gaps.count(0), "steps": len(gaps), "widest_gap": max(gaps)}


def judge_by_runner(artifact: str, prompt: str, tokens: str) -> Any:
    return judge(Runner(artifact, "cuda").logits_after, prompt, tokens)


def judge_eagerly(artifact: str, prompt: str, tokens: str) -> Any:
    model = small_model(artifact)

    def logits_after(unseen: list[int], position: int) -> Tensor:
        logits: Tensor = model(torch.tensor([unseen]), position + torch.arange(len(unseen)))
        return logits[0, -1]

    return judge(logits_after, prompt, tokens)


def load(artifact: str) -> float:
    """As in aotload's figure, creating the context counts."""
    started = time.perf_counter()
    torch.cuda.init()
    _runner = Runner(artifact, "cuda")
    torch.cuda.synchronize()
    return time.perf_counter() - started


def decode(artifact: str, prompt: str, count: str) -> float:
    runner = Runner(artifact, "cuda")
    return decode_rate([seconds for _, seconds in runner.greedy(json.loads(prompt), int(count))])


def call_on_a_busy_stream(artifact: str) -> float:
    """How far a product is from torch's, when its input is written late and it is read late."""
    import aotload

    values = torch.randn(3, 19, 37, device="cuda")
    single, half, expected = torch.zeros_like(values), values.half(), values @ values.mT
    others = [-tensor.cpu() for tensor in (values, half)]
    with aotload.load(artifact) as model, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 29)
        product = model(single.copy_(values), half)[-1]
        torch.cuda._sleep(1 << 29)
        kept = product.clone()
        del product
        model(others[0] * 2, others[1])
    torch.cuda.synchronize()
    return float((kept - expected).abs().max())


def describe() -> Any:
    """The card and torch, and the card's rate for copies from pinned memory."""
    source = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    target, times = torch.empty_like(source, device="cuda"), []
    for _ in range(9):
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    headers = Path(torch.__file__).parent / "include/torch/csrc/inductor/aoti_runtime"
    return {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "bus_rate": source.nbytes / min(times),
        "has_pinned_ring": any(
            "AOTI_COPY_USE_PINNED" in h.read_text() for h in headers.glob("*.h")
        ),
    }


def hold(left: str) -> None:
    """Answers each line of stdin with the most that others have taken since the last."""
    surplus = max(torch.cuda.mem_get_info()[0] - int(left), 0)
    sizes = (min(surplus - done, 1 << 30) for done in range(0, surplus, 1 << 30))
    held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    idle = least = torch.cuda.mem_get_info()[0]
    while True:
        least = min(least, torch.cuda.mem_get_info()[0])
        if select.select([sys.stdin], [], [], 0.005)[0]:
            if not sys.stdin.readline():
                break
            print(idle - least, flush=True)
            least = idle
    del held


STEPS: list[Callable[..., Any]] = [
    export,
    judge_by_runner,
    judge_eagerly,
    load,
    decode,
    call_on_a_busy_stream,
    describe,
    hold,
]

if __name__ == "__main__":
    (step,) = (step for step in STEPS if step.__name__ == sys.argv[1])
    if (result := step(*sys.argv[2:])) is not None:
        print(json.dumps(result))
