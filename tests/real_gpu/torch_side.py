"""The work that needs torch."""

import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from child import call_one_of
from torch_runner import Runner, decode_rate

PREFILL_TOKENS = 1024


def describe() -> Any:
    """The card, and the torch and cuBLAS that it is compared with."""
    headers = Path(torch.__file__).parent / "include/torch/csrc/inductor/aoti_runtime"
    mapped = Path("/proc/self/maps").read_text().split()
    return {
        "card": torch.cuda.get_device_name(),
        "architecture": "sm_{}{}".format(*torch.cuda.get_device_capability()),
        "memory_bytes": torch.cuda.mem_get_info()[1],
        "torch": torch.__version__,
        "cublas": next((path for path in mapped if "/libcublas.so" in path), None),
        "has_pinned_ring": any(
            "AOTI_COPY_USE_PINNED" in header.read_text() for header in headers.glob("*.h")
        ),
    }


def export_small(recipe: str, artifact: str) -> None:
    """With all that a fixture has beside it."""
    from kernel_sources import record_kernels
    from recipes import make

    kernels = record_kernels()
    make(recipe, Path(artifact), scrubbed=True)
    Path(artifact).with_suffix(".kernels.json").write_text(json.dumps(kernels, indent=1))


def export_large(artifact: str, is_tenth: bool, by_torchs_writer: bool) -> None:
    from make_8b_shape import LLAMA_8B, TENTH, write_by_torch, write_streaming

    write = write_by_torch if by_torchs_writer else write_streaming
    write(TENTH if is_tenth else LLAMA_8B, Path(artifact), "cuda", static=True)


def export_for_prefill(artifact: str) -> None:
    from make_8b_shape import QUARTER, write_streaming

    write_streaming(QUARTER, Path(artifact), "cuda", static=False, context=2 * PREFILL_TOKENS)


def export_timed(name: str, artifact: str, device: str) -> None:
    from cuda_operators import Cases
    from cuda_recipes import on_cuda
    from stock_export import compile_module
    from timed_cases import CASES

    case = CASES[name]()
    module = Cases([case]) if device == "cpu" else on_cuda(Cases([case]))
    compile_module(module, tuple(it.to(device) for it in case.inputs), Path(artifact))
    torch.save(case.inputs, Path(artifact).with_suffix(".inputs"))


def time_cases(artifacts: list[str], device: str) -> Any:
    """In one process, since each start of torch takes seconds."""
    inputs = (torch.load(Path(it).with_suffix(".inputs")) for it in artifacts)
    return [_time_both(*each, device, 200) for each in zip(artifacts, inputs, strict=True)]


def time_prefill(artifact: str) -> Any:
    positions = torch.arange(PREFILL_TOKENS, dtype=torch.int32)
    return _time_both(artifact, [positions[None] * 7, positions], "cuda", 15)


def _time_both(artifact: str, given: list[torch.Tensor], device: str, rounds: int) -> Any:
    """The median seconds of alternating calls, each with its wait, and how far the results are."""
    import aotload

    inputs, runner = [it.to(device) for it in given], Runner(artifact, device).runner
    with aotload.load(artifact, backend="native") as model:
        calls = {"aotload": partial(model, *inputs), "torch": partial(runner.run, inputs)}
        seconds: dict[str, list[float]] = {side: [] for side in calls}
        for side, call in [*calls.items()] * rounds:
            started = time.perf_counter()
            call()
            if device != "cpu":
                torch.cuda.synchronize()
            seconds[side].append(time.perf_counter() - started)
        (ours,), (torchs,) = (tree_leaves(call()) for call in calls.values())
        difference = (ours.double() - torchs.double()).abs().max() / torchs.abs().max()
    epsilons = float(difference.nan_to_num(1e30)) / torch.finfo(torchs.dtype).eps
    return {side: statistics.median(it) for side, it in seconds.items()} | {"epsilons": epsilons}


def beside_torchs_runner(artifact: str) -> Any:
    """How far our outputs are from those of torch's runner, on the same file and card."""
    import aotload
    from wheel_side import deviations

    runner = Runner(artifact, "cuda").runner

    def judge(*inputs: Any) -> Any:
        outputs = runner.run([torch.from_numpy(array).cuda() for array in inputs])
        kinds = [str(tensor.dtype).removeprefix("torch.") for tensor in outputs]
        pairs = zip(outputs, kinds, strict=True)
        return [tensor.double().cpu().numpy().astype(kind) for tensor, kind in pairs]

    with aotload.load(artifact) as model:
        return deviations(model, Path(artifact), judge)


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


def bus_rate() -> float:
    """Bytes a second, from pinned memory."""
    source = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    target, times = torch.empty_like(source, device="cuda"), []
    for _ in range(9):
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return source.nbytes / min(times)


def load(artifact: str) -> float:
    """Its seconds. As in aotload's figure, creating the context counts."""
    started = time.perf_counter()
    torch.cuda.init()
    _runner = Runner(artifact, "cuda")
    torch.cuda.synchronize()
    return time.perf_counter() - started


def decode(artifact: str, prompt: list[int], our_tokens: list[int]) -> Any:
    """torch's rate, and then how far below its best logit each of our tokens lies, in epsilons."""
    runner = Runner(artifact, "cuda")
    rate = decode_rate([seconds for _, seconds in runner.greedy(prompt, len(our_tokens))])
    unseen, position, gaps = prompt, 0, []
    for token in our_tokens:
        logits = runner.logits_after(unseen, position).cpu()
        epsilon, logits = torch.finfo(logits.dtype).eps, logits.float()
        gap = (logits.max() - logits[token]) / logits.abs().max() / epsilon
        gaps.append(float(gap.nan_to_num(1e30)))
        unseen, position = [token], position + len(unseen)
    return {"tokens_per_second": rate, "agreed": gaps.count(0), "widest_gap": max(gaps)}


if __name__ == "__main__":
    call_one_of(
        describe,
        export_small,
        export_large,
        export_for_prefill,
        export_timed,
        time_cases,
        time_prefill,
        beside_torchs_runner,
        call_on_a_busy_stream,
        bus_rate,
        load,
        decode,
    )
