"""The work that needs torch."""

import dataclasses
import json
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from child import call_one_of
from torch_runner import Runner, decode_rate

PREFILL_TOKENS = 1024
#: Of each timed case, with weights and inputs of their own, so that together they exceed the L2.
COPIES = 8

# aotload never rounds f32 to TF32, and by default cuDNN does.
torch.backends.cudnn.allow_tf32 = False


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


def export_small(name: str, has_state: bool) -> None:
    """With all that a fixture has beside it."""
    import tiny_package
    from kernel_sources import record_kernels
    from recipes import make

    artifact, kernels = Path(name), record_kernels()
    if has_state:
        tiny_package.make(artifact, "cuda")
    else:
        make(f"cuda-{artifact.stem}", artifact, scrubbed=True)
    artifact.with_suffix(".kernels.json").write_text(json.dumps(kernels, indent=1))


def export_large(artifact: str, is_tenth: bool, by_torchs_writer: bool) -> None:
    from make_8b_shape import LLAMA_8B, TENTH, write_by_torch, write_streaming

    write = write_by_torch if by_torchs_writer else write_streaming
    write(TENTH if is_tenth else LLAMA_8B, Path(artifact), "cuda", static=True)


def export_for_prefill(artifact: str) -> None:
    from make_8b_shape import QUARTER, write_streaming

    write_streaming(QUARTER, Path(artifact), "cuda", static=False, context=2 * PREFILL_TOKENS)


def export_int4(artifact: str, is_tiny: bool) -> None:
    from kernel_sources import record_kernels
    from make_int4_shape import LLAMA_8B, TINY, export_random

    kernels = record_kernels()
    export_random(TINY if is_tiny else LLAMA_8B, Path(artifact), "cuda")
    Path(artifact).with_suffix(".kernels.json").write_text(json.dumps(kernels))


def export_stand_ins(name: str) -> None:
    """For the CPU, where a rehearsal can run torch's runner."""
    import operators
    from answers import Recorder
    from make_8b_shape import write_streaming
    from stock_export import compile_module
    from tiny_llama import TINY

    (folder := Path(f"{name}.new")).mkdir(exist_ok=True)
    config = dataclasses.replace(TINY, vocab_size=8 * PREFILL_TOKENS)
    write_streaming(config, folder / "llama.so", "cpu", static=False, context=2 * PREFILL_TOKENS)
    for file, module, dtypes in (
        ("only-cublas.so", operators.OnlyCublas(), (torch.float32, torch.float16)),
        ("products.pt2", operators.Products(), (*operators.FLOATS, torch.float64)),
    ):
        inputs = operators.batches(dtypes)
        compile_module(module, inputs, folder / file)
        recorder = Recorder(folder / file, module)
        recorder.call(*inputs)
        recorder.save()
    folder.rename(name)


def export_timed(name: str, artifact: str, device: str) -> None:
    from cuda_operators import Cases
    from cuda_recipes import on_cuda
    from stock_export import compile_module
    from timed_cases import CASES

    cases = [CASES[name]() for _ in range(COPIES)]
    module = Cases(cases) if device == "cpu" else on_cuda(Cases(cases))
    inputs = [it for case in cases for it in case.inputs]
    compile_module(module, tuple(it.to(device) for it in inputs), Path(artifact))
    torch.save(inputs, Path(artifact).with_suffix(".inputs"))


def time_cases(artifacts: list[str], device: str) -> Any:
    """In one process, since each start of torch takes seconds."""
    inputs = (torch.load(Path(it).with_suffix(".inputs")) for it in artifacts)
    return [_time_both(*each, device, 50) for each in zip(artifacts, inputs, strict=True)]


def time_prefill(artifact: str, device: str) -> Any:
    positions = torch.arange(PREFILL_TOKENS, dtype=torch.int32)
    return _time_both(artifact, [positions[None] * 7, positions], device, 15)


def _time_both(artifact: str, given: list[torch.Tensor], device: str, rounds: int) -> Any:
    """The median seconds for each output of alternating calls, and how far the results are."""
    import aotload

    inputs, runner = [it.to(device) for it in given], Runner(artifact, device).runner
    with aotload.load(artifact, backend="native", trust_inputs=True) as model:
        calls = {"aotload": partial(model, *inputs), "torch": partial(runner.run, inputs)}
        seconds: dict[str, list[float]] = {side: [] for side in calls}
        for side, call in [*calls.items()] * rounds:
            seconds[side].append(_seconds_of(call, device))
        ours, torchs = (torch.stack(tree_leaves(call())) for call in calls.values())
        difference = (ours.double() - torchs.double()).abs().max() / torchs.abs().max()
    epsilons = float(difference.nan_to_num(1e30)) / torch.finfo(torchs.dtype).eps
    medians = {side: statistics.median(it) / len(ours) for side, it in seconds.items()}
    return medians | {"epsilons": epsilons}


def _seconds_of(call: Callable[[], Any], device: str) -> float:
    """On a GPU, between events. aotload's stream waits for torch's, and ends within the call."""
    if device == "cpu":
        return timeit.timeit(call, number=1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def beside_torchs_runner(artifact: str, device: str) -> Any:
    """How far our outputs are from those of torch's runner, on the same file and card."""
    import aotload
    from wheel_side import deviations

    runner = Runner(artifact, device).runner

    def judge(*inputs: Any) -> Any:
        # torch takes no bf16 from NumPy, so the values go by way of f64.
        wide = [(torch.tensor(it.astype("f8")), getattr(torch, it.dtype.name)) for it in inputs]
        outputs = runner.run([tensor.to(dtype).to(device) for tensor, dtype in wide])
        kinds = [str(tensor.dtype).removeprefix("torch.") for tensor in outputs]
        pairs = zip(outputs, kinds, strict=True)
        return [tensor.double().cpu().numpy().astype(kind) for tensor, kind in pairs]

    with aotload.load(artifact, trust_inputs=True) as model:
        return deviations(model, Path(artifact), judge)


def call_on_a_busy_stream(artifact: str, device: str) -> float:
    """How far a product is from torch's, when its input is written late and it is read late."""
    import aotload

    side: Any = torch.get_device_module(device)
    keep_busy = partial(getattr(side, "_sleep", int), 1 << 29)
    values = torch.randn(3, 19, 37, device=device)
    single, half, expected = torch.zeros_like(values), values.half(), values @ values.mT
    others = [-tensor.cpu() for tensor in (values, half)]
    with aotload.load(artifact) as model, side.stream(side.Stream()):
        side.synchronize()
        keep_busy()
        product = model(single.copy_(values), half)[-1]
        keep_busy()
        kept = product.clone()
        del product
        model(others[0] * 2, others[1])
    side.synchronize()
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


def load(artifact: str, device: str) -> float:
    """Its seconds. As in aotload's figure, creating the context counts."""
    started = time.perf_counter()
    torch.cuda.init()
    _runner = Runner(artifact, device)
    torch.cuda.synchronize()
    return time.perf_counter() - started


def decode(artifact: str, prompt: list[int], our_tokens: list[int], device: str) -> Any:
    """torch's rate, and then how far below its best logit each of our tokens lies, in epsilons."""
    runner = Runner(artifact, device)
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
        export_int4,
        export_stand_ins,
        export_timed,
        time_cases,
        time_prefill,
        beside_torchs_runner,
        call_on_a_busy_stream,
        bus_rate,
        load,
        decode,
    )
