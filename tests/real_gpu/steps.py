"""The steps, and the way in which each one gets its verdict."""

import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import answers_steps as answers
import engine_steps as engine
import kernel_steps as kernels
import proof_steps as proof
import speed_steps as speed
from exports import FORMAT_2, LARGE_SECONDS, SMALL, SMALL_SECONDS, WITH_STATE, Exports
from machine import Machine
from report import Check, Entry, FailedError, Findings, Report, SkippedError, TimedOutError

PARTS = ["fixtures", "exports", "kernels", "python", "proof", "engine", "load", "decode", "prefill"]
NEED_THE_LARGE_ARTIFACT = ["proof", "load", "decode"]


class Step(NamedTuple):
    #: It runs if one of these does.
    parts: list[str]
    name: str
    seconds: float
    work: Callable[[Machine], Findings]


def all_steps(exports: Exports) -> list[Step]:
    """Those that measure nothing come first, while the large exports are still being made."""
    facts: dict[str, Any] = {}
    tokens: list[list[int]] = []

    def describe(machine: Machine) -> Findings:
        facts.update(machine.torch("describe").result)
        claim = "{card} is {architecture}, as the fixtures are; torch is {torch}".format(**facts)
        return Findings([Check(claim, facts["architecture"] == "sm_90")], facts)

    large, timed = NEED_THE_LARGE_ARTIFACT, ["load", "decode"]
    rows: list[tuple[list[str], str, float, Callable[[Machine], Findings]]] = [
        (PARTS, "the card", 90, describe),
        (["fixtures"], "aotload doctor", 90, answers.doctor),
        (["fixtures"], "the command's tokens", 60, answers.command_tokens),
        *(
            (["fixtures"], f"the fixture {it.name}", 45, partial(answers.replay, it))
            for it in answers.committed()
        ),
        (["fixtures"], "a fixture under compute-sanitizer", 90, kernels.command_under_sanitizer),
    ]
    for name in SMALL:
        parts = ["exports", "kernels"] if name == "operators.pt2" else ["exports"]
        if name not in WITH_STATE:
            replay = partial(answers.fresh, exports, name)
            rows.append((parts, f"a fresh {name}", SMALL_SECONDS, replay))
        if name in FORMAT_2 + WITH_STATE:
            generate = partial(answers.fresh_tokens, exports, name)
            rows.append((parts, f"the tokens of a fresh {name}", SMALL_SECONDS, generate))
        else:
            beside = partial(answers.fresh_beside_runner, exports, name)
            rows.append((parts, f"a fresh {name}, beside torch's runner", 60, beside))
    sanitized = partial(kernels.kernels_under_sanitizer, exports)
    rows += [
        (
            ["exports"],
            "the way round our kernels",
            60,
            partial(answers.fresh_through_libtorch, exports),
        ),
        (
            ["exports", "kernels"],
            "keeping the small exports",
            SMALL_SECONDS,
            exports.keep_small_ones,
        ),
        (["kernels"], "our kernels under memcheck", 90, partial(sanitized, "memcheck")),
        (["kernels"], "our kernels under racecheck", 90, partial(sanitized, "racecheck")),
        (["python"], "a device assert", 45, answers.device_assert),
        (
            ["python"],
            "the wheel with torch's tensors",
            60,
            partial(answers.torchs_tensors, exports),
        ),
        (large, "the 8B shape, by torch's writer", LARGE_SECONDS, exports.await_torchs_writer),
        (large, "the 8B shape, by our streaming writer", 360, exports.stream_instead),
        (
            ["proof"],
            "16 GB in 24 GB",
            120,
            partial(proof.generate_within, exports, tokens, offload=False),
        ),
        (
            ["proof"],
            "16 GB in 12 GB, offloaded",
            180,
            partial(proof.generate_within, exports, tokens, offload=True),
        ),
        (
            ["proof"],
            "16 GB in 12 GB, with 2 GiB of host memory",
            120,
            partial(proof.generate_from_storage, exports, tokens),
        ),
        (["proof"], "unload and load again", 90, partial(proof.load_again, exports)),
        (["engine"], "int4, one sequence", LARGE_SECONDS, partial(engine.one_sequence, exports)),
        (["engine"], "int4, many sequences", 120, partial(engine.many_sequences, exports)),
        (["kernels"], "our kernels' times", 120, partial(kernels.kernel_times, exports)),
        (["load"], "a load from the cache", 90, partial(speed.load_rate, exports, cold=False)),
        (timed, "unzipping", 150, partial(speed.unzip, exports)),
        (["load"], "torch's load, unzipped", 90, partial(speed.torchs_unzipped_load, exports)),
        (
            ["load"],
            "torch's load, with its pinned ring",
            90,
            partial(speed.torchs_pinned_load, exports, facts),
        ),
        (["decode"], "decoding beside torch", 180, partial(speed.decoding, exports, facts)),
        (["prefill"], "prefill beside torch", 90, partial(speed.prefill, exports)),
        # These two are the slowest, and the last one empties the cache.
        (["load"], "torch's load of the package", 180, partial(speed.torchs_package_load, exports)),
        (["load"], "a load from storage", 150, partial(speed.load_rate, exports, cold=True)),
    ]
    return [Step(*row) for row in rows]


def take(step: Step, machine: Machine, report: Report) -> None:
    """`machine` has the step's deadline. Whatever happens, the next step can go on."""
    started = time.monotonic()
    entry = Entry(step.name, round(max(machine.deadline - started, 0)))
    report.entries.append(entry)
    report.save()
    try:
        if started >= machine.deadline:
            raise TimedOutError("the time for all steps was used up")
        entry.findings = step.work(machine)
        if machine.is_simulated:
            entry.findings.checks = [it for it in entry.findings.checks if not it.is_about_speed]
        entry.verdict = entry.findings.verdict()
    except SkippedError as reason:
        entry.verdict, entry.reason = "skipped", str(reason)
    except TimedOutError as reason:
        entry.verdict, entry.reason = "timed out", str(reason)
    except FailedError as reason:
        entry.verdict, entry.reason = "failed", str(reason)
    except Exception:
        entry.verdict, entry.reason = "failed", traceback.format_exc()
    entry.seconds = time.monotonic() - started
    report.save()
    print(entry)
