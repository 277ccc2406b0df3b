"""The steps that time what users run: our own package in int4, over pages and with CUDA graphs."""

import json

from answers_steps import kernels_of
from exports import Exports
from machine import Machine
from report import Check, Findings


def one_sequence(exports: Exports, machine: Machine) -> Findings:
    package = exports.finished(exports.for_engine)
    long_prompt, tokens = (40, 4) if machine.is_simulated else (16_000, 200)
    short, long = (
        machine.generate(package, [1] * it, tokens, "--ignore-eos", kernels=kernels_of(package))
        for it in (8, long_prompt)
    )
    run, late, bandwidth = short.result["run"], long.result["run"], machine.bandwidth()
    share, graphs = run["decode_bytes_per_second"] / bandwidth, run["cuda_graphs"]
    reading = f"it reads the weights at {share:.0%} of the memory's {bandwidth / 1e9:.0f} GB/s"
    rate = f"{run['decode_tokens_per_second']:.0f} tokens/s"
    checks = [
        Check(f"CUDA graphs: {graphs}", graphs["launches"] >= tokens - 3),
        Check(
            f"a prompt of {long_prompt} tokens is continued", len(long.result["tokens"]) == tokens
        ),
        Check(f"{rate}: {reading} (at least 70%)", share >= 0.7, is_about_speed=True),
    ]
    return Findings(checks, {} if machine.is_simulated else {"short": run, "long": late})


def many_sequences(exports: Exports, machine: Machine) -> Findings:
    """Up to 64 rows multiply the packed weights, and 65 unpack them for cuBLAS."""
    package = exports.finished(exports.for_engine)
    counts, tokens = ([1, 16], 2) if machine.is_simulated else ([1, 8, 16, 32, 64, 65], 64)
    flags = ["--sequences", ",".join(map(str, counts)), "--samples=1", "--json"]
    flags += [f"--prompt-tokens={tokens}", f"--max-new-tokens={tokens}"]
    command = [machine.aotload, "bench", str(package), *flags]
    results = json.loads(machine.on_card(command, kernels_of(package)).stdout)["results"]
    rates = {it["sequences"]: it["metrics"]["decode_tokens_per_second"]["median"] for it in results}
    gain = rates[16] / rates[1]
    checks = [
        Check(f"{list(rates)} sequences ran side by side", list(rates) == counts),
        Check(
            f"16 reach {gain:.1f} times the rate of one (at least 8)",
            gain >= 8,
            is_about_speed=True,
        ),
    ]
    return Findings(checks, {} if machine.is_simulated else {"tokens_per_second": rates})
