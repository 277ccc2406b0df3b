"""The steps that put aotload's own kernels under compute-sanitizer, and time them."""

import re
import shutil

from answers_steps import PACKAGE, PAGED
from commands import ROOT
from exports import Exports
from machine import Machine
from report import Check, FailedError, Findings, SkippedError

#: aotload handles the driver's errors, such as a refusal to register memory.
MEMCHECK = ["--tool", "memcheck", "--report-api-errors", "no"]
#: Both sides round to 16 bits, at different points.
MOST_EPSILONS = 4


def own_kernels() -> list[str]:
    sources = sorted((ROOT / "abi/cuda/kernels").glob("*.ptx"))
    return [name for it in sources for name in re.findall(r"\.entry (\w+)", it.read_text())]


def sanitize(machine: Machine, options: list[str], command: list[str]) -> Findings:
    machine.needs_a_gpu("compute-sanitizer")
    places = ("compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer")
    sanitizer = next(filter(None, map(shutil.which, places)), None)
    if sanitizer is None:
        raise SkippedError("compute-sanitizer is not installed")
    try:
        printed = machine.run([sanitizer, *options, *command]).stdout
    except FailedError as error:
        if "Device not supported" in str(error):
            raise SkippedError("compute-sanitizer does not support this machine") from error
        raise
    log = "\n".join(line for line in printed.splitlines() if line.startswith("====="))
    is_clean = re.search(r"SUMMARY: 0 (errors|hazards)", log) is not None
    return Findings([Check(f"{options[1]} finds nothing", is_clean)], {"log": log[-4000:]})


def command_under_sanitizer(machine: Machine) -> Findings:
    command = machine.generation(PACKAGE, [1, 2, 3], 4)
    return sanitize(machine, [*MEMCHECK, "--leak-check", "full"], command)


def kernels_under_sanitizer(exports: Exports, tool: str, machine: Machine) -> Findings:
    """Each tensor is an allocation of its own, so that the sanitizer knows its bounds."""
    machine.needs_a_gpu("compute-sanitizer")
    machine = machine.with_wheel().setting(AOTLOAD_NO_CUDA_MEMORY_CACHING="1")
    only_ours = [word for name in own_kernels() for word in ("--kernel-name", f"kne={name}")]
    options = MEMCHECK if tool == "memcheck" else ["--tool", tool, *only_ours]
    found = {
        artifact.name: sanitize(machine, options, machine.python_call("replay", artifact))
        for artifact in (exports.small("operators.pt2"), PAGED)
    }
    if tool == "memcheck":
        found["doctor"] = sanitize(
            machine, options, [machine.aotload, "doctor", "--device", "cuda"]
        )
    checks = [check for it in found.values() for check in it.checks]
    return Findings(checks, {name: it.figures for name, it in found.items()})


def kernel_times(exports: Exports, machine: Machine) -> Findings:
    """A rehearsal takes one case through the same code, on the CPU."""
    artifacts = [exports.finished(machine.folder / f"{it}.pt2") for it in exports.timed_names]
    found = machine.torch("time_cases", artifacts, machine.torchs_device, wheel=True).result
    figures, checks = dict(zip(exports.timed_names, found, strict=True)), []
    for name, it in figures.items():
        claim = (
            f"{name} is within {it['epsilons']:.1f} epsilons of torch's (at most {MOST_EPSILONS})"
        )
        if not machine.is_simulated:
            claim += f", and takes {it['aotload'] * 1e6:.0f} µs to its {it['torch'] * 1e6:.0f}"
        checks.append(Check(claim, it["epsilons"] <= MOST_EPSILONS))
    return Findings(checks, {} if machine.is_simulated else figures)
