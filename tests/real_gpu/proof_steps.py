"""The proof that 16 GB of weights run in 24 GB, by counts that are not aotload's own."""

from dataclasses import dataclass

from exports import Exports
from machine import Machine, Outcome
from report import Check, Findings


@dataclass(frozen=True)
class Scale:
    #: What the card has free: room for one copy of the weights, and for less than one.
    roomy_bytes: int
    tight_bytes: int
    #: Beyond the weights: the context, cuBLAS, the kernels' code and working memory.
    device_allowance: int
    #: Beyond offloaded weights: the ring, and the pages of NVIDIA's libraries.
    host_allowance: int
    #: Less than the offloaded weights take.
    host_budget: int
    prompt: list[int]
    tokens: int


FULL = Scale(24 * 10**9, 12 * 10**9, 3 << 29, 2 << 30, 2 << 30, [1, 906, 11, 856, 836, 374], 200)
#: The simulator's context is no smaller for a small model, and its cuBLAS is slow.
TENTH = Scale(24 * 10**8, 12 * 10**8, 512 << 20, 256 << 20, 640 << 20, [1], 2)
#: The GPU multiplies a copy of each offloaded matrix, and the largest has 112 MiB.
COPY_BYTES = 128 << 20


def scale_of(machine: Machine) -> Scale:
    return TENTH if machine.is_simulated else FULL


def gb(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


def judge_peaks(outcome: Outcome, weights: int, offloaded: int, scale: Scale) -> list[Check]:
    """`weights` is the file's size. The lower bounds catch a count that saw nothing."""
    device, host, resident = outcome.device_bytes, outcome.host_bytes, weights - offloaded
    least, most = resident - weights // 100, resident + scale.device_allowance
    most += COPY_BYTES if offloaded else 0
    most_host = offloaded + scale.host_allowance
    return [
        Check(
            f"the device peak is {gb(device)} by the driver's count ({gb(least)} to {gb(most)})",
            least <= device <= most,
        ),
        Check(
            f"the host peak is {gb(host)} by the kernel's count (at most {gb(most_host)})",
            0 < host <= most_host,
        ),
    ]


def generate_within(
    exports: Exports, earlier: list[list[int]], machine: Machine, *, offload: bool
) -> Findings:
    """`earlier` has the tokens of the runs before, and gets these."""
    artifact, scale = exports.large(), scale_of(machine)
    free = scale.tight_bytes if offload else scale.roomy_bytes
    with machine.holding(free) as held:
        outcome = held.generate(artifact, scale.prompt, scale.tokens, *["--offload"] * offload)
    report, weights = outcome.result, artifact.stat().st_size
    offloaded, count = report["load"]["gpu"]["offloaded_bytes"], len(report["tokens"])
    lacking = weights + scale.device_allowance + COPY_BYTES - free
    most_offloaded = lacking + weights // 16 if offload else 0
    checks = [
        Check(f"{gb(weights)} gave {count} tokens with {gb(free)} free", count == scale.tokens),
        Check(
            f"{gb(offloaded)} is offloaded (at most {gb(most_offloaded)})",
            offloaded <= most_offloaded,
        ),
        *judge_peaks(outcome, weights, offloaded, scale),
    ]
    checks += [
        Check("they are the same tokens as before", report["tokens"] == it) for it in earlier
    ]
    earlier.append(report["tokens"])
    peaks = {"device_peak_bytes": outcome.device_bytes, "host_peak_bytes": outcome.host_bytes}
    return Findings(checks, {"artifact": artifact.name, **peaks, "report": report})


def generate_from_storage(exports: Exports, earlier: list[list[int]], machine: Machine) -> Findings:
    """The host cannot pin all that the card lacks room for."""
    artifact, scale = exports.large(), scale_of(machine)
    budget, count = scale.host_budget, min(scale.tokens, 8)
    with machine.holding(scale.tight_bytes) as held:
        outcome = held.generate(artifact, scale.prompt, count, "--offload", f"--memory={budget}")
    report, host = outcome.result, outcome.host_bytes
    same = [it[:count] == report["tokens"] for it in earlier]
    checks = [
        Check("they are the same tokens as before", bool(same) and all(same)),
        Check(f"the host peak is {gb(host)} (at most {gb(budget)})", 0 < host <= budget),
    ]
    return Findings(checks, {"host_peak_bytes": host, "report": report})


def load_again(exports: Exports, machine: Machine) -> Findings:
    artifact, scale = exports.large(), scale_of(machine)
    with machine.holding(scale.roomy_bytes) as held:
        outcome = held.python("load_twice", artifact)
    found, weights = outcome.result, artifact.stat().st_size
    left, most = max(found["left_bytes"]), weights // 32
    checks = [
        Check(
            "both loads had the weights on the card", min(found["loaded_bytes"]) > 0.99 * weights
        ),
        Check(f"{gb(left)} stays after an unload (at most {gb(most)})", left <= most),
        Check("the second load gives the same logits", found["agree"]),
        *judge_peaks(outcome, weights, 0, scale),
    ]
    return Findings(checks, found)
