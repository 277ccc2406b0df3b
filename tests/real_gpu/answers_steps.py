"""The steps that compare small artifacts' results with torch's."""

from pathlib import Path
from typing import Any

from commands import ROOT
from exports import Exports
from machine import Machine
from report import Check, Findings

FIXTURES = ROOT / "fixtures/cuda"
STATIC, PACKAGE = FIXTURES / "2.6-f32-static.so", FIXTURES / "2.11-bf16.pt2"
PAGED = FIXTURES / "2.16-format-2.pt2"
#: In epsilons of the largest value. A GPU's `exp` and `rsqrt` are a few roundings from the CPU's,
#: and TF32 would be thousands.
MOST_EPSILONS = {"float64": 100, "float32": 100, "float16": 4, "bfloat16": 4}


def committed() -> list[Path]:
    return sorted([*FIXTURES.glob("*.so"), *FIXTURES.glob("*.pt2")])


def kernels_of(artifact: Path) -> Path:
    return artifact.with_suffix(".kernels.json")


def judge(found: Any, whose: str, backend: str) -> Findings:
    checks = [Check(f"it ran on the {backend} backend", found["backend"] == backend)]
    for dtype, worst in found["epsilons"].items():
        most = MOST_EPSILONS[dtype]
        claim = f"{dtype} outputs are within {worst:.1f} epsilons of {whose} (at most {most})"
        checks.append(Check(claim, worst <= most))
    return Findings([*checks, Check("outputs were compared", len(checks) > 1)], found)


def replay(artifact: Path, machine: Machine, backend: str = "native") -> Findings:
    found = machine.python("replay", artifact, backend, kernels=kernels_of(artifact)).result
    return judge(found, "eager torch's on the CPU", backend)


def doctor(machine: Machine) -> Findings:
    command = [machine.aotload, "doctor", "--device", "cuda", "--json"]
    findings = machine.on_card(command, kernels_of(PAGED)).result["findings"]
    return Findings([Check("{subject}: {text}".format(**it), it["passed"]) for it in findings])


def command_tokens(machine: Machine) -> Findings:
    prompt, greedy = machine.files("greedy_answer", STATIC)
    modes = [("auto", "4MiB"), ("mmap", "4MiB"), ("read", "8KiB")]
    checks = []
    for mode, size in modes[:1] if machine.is_simulated else modes:
        flags = ("--load-mode", mode, "--chunk-size", size)
        outcome = machine.generate(STATIC, prompt, len(greedy), *flags, kernels=kernels_of(STATIC))
        claim = f"the tokens are eager torch's with --load-mode {mode} --chunk-size {size}"
        checks.append(Check(claim, outcome.result["tokens"] == greedy))
    return Findings(checks, outcome.result["load"]["gpu"])


def fresh(exports: Exports, name: str, machine: Machine) -> Findings:
    return replay(exports.small(name), machine)


def fresh_tokens(exports: Exports, name: str, machine: Machine) -> Findings:
    """Through the engine, with a prompt of several chunks."""
    artifact = exports.small(name)
    prompt, greedy = machine.files("greedy_answer", artifact, "2")
    flags = ("--prefill-chunk", "20", "--ignore-eos")
    outcome = machine.generate(artifact, prompt, len(greedy), *flags, kernels=kernels_of(artifact))
    tokens = outcome.result["tokens"]
    return Findings([Check(f"{tokens} are transformers' tokens, {greedy}", tokens == greedy)])


def fresh_through_libtorch(exports: Exports, machine: Machine) -> Findings:
    machine.needs_a_gpu("libtorch's kernels")
    return replay(exports.small("llama.pt2"), machine, "libtorch")


def fresh_beside_runner(exports: Exports, name: str, machine: Machine) -> Findings:
    fresh = exports.small(name)
    artifact = exports.for_torchs_runner(lambda: fresh, "products.pt2")
    found = machine.torch(
        "beside_torchs_runner", artifact, machine.torchs_device, wheel=True
    ).result
    return judge(found, "those of torch's runner", "native")


def device_assert(machine: Machine) -> Findings:
    errors = machine.python("errors_after_a_bad_token", PACKAGE, kernels=kernels_of(PACKAGE)).result
    claim = "that call and the next are errors that name a poisoned context"
    holds = len(errors) == 2 and all("poisoned" in error for error in errors)
    return Findings([Check(claim, holds)], {"errors": errors})


def torchs_tensors(exports: Exports, machine: Machine) -> Findings:
    artifact = exports.for_torchs_runner(lambda: FIXTURES / "2.11-only-cublas.so", "only-cublas.so")
    error = machine.torch(
        "call_on_a_busy_stream", artifact, machine.torchs_device, wheel=True
    ).result
    claim = f"a product on a busy stream is within {error:.1e} of torch's (at most 1e-3)"
    return Findings([Check(claim, error <= 1e-3)])
