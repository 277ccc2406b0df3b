"""The steps that time the large artifact. Nothing else uses the card or polls it meanwhile."""

import statistics
from pathlib import Path
from typing import Any

from commands import spread
from exports import Exports
from machine import Machine
from proof_steps import scale_of
from report import Check, Findings, SkippedError

PINNED_RING = {"AOTI_COPY_USE_PINNED_ASYNC": "1", "AOTI_COPY_STAGE_CPU_THREADS": "8"}
DECODING_ROUNDS = 3


def load_rate(exports: Exports, machine: Machine, *, cold: bool) -> Findings:
    artifact = exports.large()
    limits = {"storage": machine.files("cold_rate" if cold else "cached_rate", artifact)}
    limits["bus"] = machine.torch("bus_rate").result
    outcome = machine.generate(artifact, [1], 0)
    load = outcome.result["load"]
    rate = load["gpu"]["upload_bytes"] / load["gpu"]["upload_seconds"]
    share = rate / min(limits.values())
    beside = " and ".join(f"{name} {limit / 1e9:.1f}" for name, limit in limits.items())
    streamed = (
        f"it loads in {load['seconds']:.2f} s, streaming {rate / 1e9:.1f} GB/s beside {beside}"
    )
    is_whole = load["gpu"]["upload_bytes"] > 0.99 * artifact.stat().st_size
    checks = [
        Check(f"all the weights were read, in {load['mode']} mode", is_whole),
        Check(f"{streamed}: {share:.0%} (at least 90%)", share >= 0.9, is_about_speed=True),
    ]
    figures = {"process_seconds": outcome.seconds, "host_peak_bytes": outcome.host_bytes}
    return Findings(checks, figures | {"limits": limits, "load": load})


def unzipped(exports: Exports, machine: Machine) -> Path:
    """torch's package loader would unzip it again in each process."""
    library = machine.folder / "unzipped/model.so"
    if not library.exists():
        machine.files("unzip", exports.large(), library)
    return library


def unzip(exports: Exports, machine: Machine) -> Findings:
    library = unzipped(exports, machine)
    load = machine.generate(library, [1], 0).result["load"]
    is_whole = load["gpu"]["upload_bytes"] > 0.99 * library.stat().st_size
    return Findings([Check("aotload loads the bare library too", is_whole)], {"load": load})


def beside_torchs_load(artifact: Path, machine: Machine) -> Findings:
    machine.files("cached_rate", artifact)
    ours, torchs = (
        machine.generate(artifact, [1], 0),
        machine.torch("load", artifact, machine.torchs_device),
    )
    seconds = {"aotload": ours.result["load"]["seconds"], "torch": torchs.result}
    claim = "from the cache, aotload takes {aotload:.2f} s and torch {torch:.2f} s".format(
        **seconds
    )
    peaks = {"aotload": ours.host_bytes, "torch": torchs.host_bytes}
    check = Check(claim, seconds["aotload"] <= seconds["torch"], is_about_speed=True)
    has_loaded = Check("both loaders took the file", min(seconds.values()) > 0)
    return Findings([has_loaded, check], {"seconds": seconds, "host_peak_bytes": peaks})


def torchs_package_load(exports: Exports, machine: Machine) -> Findings:
    return beside_torchs_load(exports.for_torchs_runner(exports.large, "llama.so"), machine)


def torchs_unzipped_load(exports: Exports, machine: Machine) -> Findings:
    library = exports.for_torchs_runner(lambda: unzipped(exports, machine), "llama.so")
    return beside_torchs_load(library, machine)


def torchs_pinned_load(exports: Exports, facts: dict[str, Any], machine: Machine) -> Findings:
    if not facts.get("has_pinned_ring"):
        raise SkippedError("this torch has no pinned ring")
    return torchs_unzipped_load(exports, machine.setting(**PINNED_RING))


def decoding(exports: Exports, facts: dict[str, Any], machine: Machine) -> Findings:
    library = exports.for_torchs_runner(lambda: unzipped(exports, machine), "llama.so")
    scale, device, ours, torchs = scale_of(machine), machine.torchs_device, [], []
    same_cublas = machine.setting(AOTLOAD_CUBLAS=facts["cublas"])
    for _ in range(1 if machine.is_simulated else DECODING_ROUNDS):
        report = same_cublas.generate(library, scale.prompt, scale.tokens).result
        found = machine.torch("decode", library, scale.prompt, report["tokens"], device).result
        ours.append(report["run"]["decode_tokens_per_second"])
        torchs.append(found["tokens_per_second"])
    agreement = (
        f"{found['agreed']} of {scale.tokens} tokens are torch's, and the rest within"
        f" {found['widest_gap']:.1f} epsilons of its best (at most 3)"
    )
    rate = statistics.median(ours)
    ratio = rate / statistics.median(torchs)
    rates = f"tokens/s: aotload {spread(ours, 1)}, torch {spread(torchs, 1)}"
    run, graphs, bandwidth = report["run"], report["run"]["cuda_graphs"], machine.bandwidth()
    share = run["decode_bytes_per_second"] / run["decode_tokens_per_second"] * rate / bandwidth
    reading = f"it reads the weights at {share:.0%} of the memory's {bandwidth / 1e9:.0f} GB/s"
    checks = [
        Check(agreement, found["widest_gap"] <= 3),
        Check(f"CUDA graphs: {graphs}", bool(graphs and graphs["launches"]), is_about_speed=True),
        Check(f"{rates}: {ratio:.2f} times (at least 1.3)", ratio >= 1.3, is_about_speed=True),
        Check(f"{reading} (at least 80%)", share >= 0.8, is_about_speed=True),
    ]
    return Findings(checks, {"aotload": ours, "torch": torchs, "cublas": facts["cublas"]})


def prefill(exports: Exports, machine: Machine) -> Findings:
    library = exports.for_torchs_runner(lambda: exports.finished(exports.for_prefill), "llama.so")
    found = machine.torch("time_prefill", library, machine.torchs_device, wheel=True).result
    ratio, epsilons = found["torch"] / found["aotload"], found["epsilons"]
    times = f"aotload takes {found['aotload'] * 1e3:.1f} ms, and torch {found['torch'] * 1e3:.1f}"
    checks = [
        Check(
            f"the logits are within {epsilons:.1f} epsilons of torch's (at most 8)", epsilons <= 8
        ),
        Check(
            f"{times}: {ratio:.2f} times its rate (at least 0.8)", ratio >= 0.8, is_about_speed=True
        ),
    ]
    return Findings(checks, found)
