"""Checks and measures aotload on a real GPU, beside torch. The parts, in their order:

fixtures  `aotload doctor` passes, and the checked-in CUDA artifacts give their answers
exports   small artifacts that this card has exported give torch's results
kernels   our own kernels give torch's results, pass compute-sanitizer, and are timed beside torch's
python    a device assert is an error, and the wheel takes torch's tensors
proof     the shape of Llama 3.1 8B runs in 24 GB, and with --offload in 12 GB, and loads again
engine    that shape from our exporter in int4: a long prompt, and 1 to 64 sequences
load      the load rate, beside torch's loaders, the storage and the bus
decode    the decoding rate and the tokens, beside torch's runner
prefill   the rate of a prompt through a default export, beside torch's runner

The exit status is 0 if every step passed or was skipped, 3 if --watch ends first, and otherwise 1.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import background
from commands import ROOT
from exports import SMALL, Exports
from machine import Machine, end_all
from report import Report
from steps import NEED_THE_LARGE_ARTIFACT, PARTS, all_steps, take

#: A rehearsal interprets kernels, and may have only two cores for all the exports.
REHEARSAL_SLOWNESS = 6


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tests/real_gpu/run",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    add, scratch = parser.add_argument, Path(os.environ.get("TMPDIR", "/var/tmp"))
    add("parts", nargs="*", metavar="PART", help="by default, all")
    add("--report", type=Path, help="gets report.json, and the small exports as artifacts.tar.gz")
    add("--background", action="store_true", help="go on after this command, in --folder")
    add("--watch", action="store_true", help="follow it to its end, or for --watch-seconds")
    add("--watch-seconds", type=float, default=540)
    add("--minutes", type=float, default=19, help="the time for all steps (19)")
    add("--rehearse", action="store_true", help="on the simulator, at a tenth of the size")
    add("--aotload", help="a binary in place of the wheel's")
    add("--wheel", type=Path, default=max(ROOT.glob("target/wheels/aotload-*.whl"), default=None))
    add("--folder", type=Path, default=scratch / "aotload-real-gpu", help="needs 60 GB; is kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    if arguments.watch and not arguments.report:
        parser.error("--watch needs --report")
    if not arguments.wheel and (arguments.background or not arguments.watch):
        parser.error("there is no wheel; tests/real_gpu/build makes it")
    arguments.folder = arguments.folder.resolve()
    return arguments


def run(arguments: argparse.Namespace) -> int:
    parts, is_simulated = set(arguments.parts or PARTS), arguments.rehearse
    slowness = REHEARSAL_SLOWNESS if is_simulated else 1
    folder = arguments.folder / ("simulated" if is_simulated else "real")
    shutil.rmtree(wheel := folder / "wheel", ignore_errors=True)
    shutil.unpack_archive(arguments.wheel, wheel, "zip")
    (command,) = wheel.glob("*.data/scripts/aotload")
    command.chmod(0o755)
    deadline = time.monotonic() + 60 * arguments.minutes * slowness
    machine = Machine(arguments.aotload or str(command), wheel, folder, is_simulated, deadline)
    machine = machine.setting(AOTLOAD_CACHE=str(folder / "cache"), AOTLOAD_PROGRAM=str(command))
    report = Report(arguments.report or folder, is_simulated=is_simulated)
    exports = Exports(machine, slowness, report.folder / "artifacts")
    try:
        if parts.intersection(NEED_THE_LARGE_ARTIFACT):
            exports.start_large()
        if "engine" in parts:
            exports.start_for_engine()
        if "exports" in parts:
            exports.start_small(SMALL)
        if "kernels" in parts:
            exports.start_small(["operators.pt2"])
            exports.start_timed()
        if "prefill" in parts:
            exports.start_for_prefill()
        if is_simulated and parts & {"exports", "python", "load", "decode", "prefill"}:
            exports.start_stand_ins()
        for step in all_steps(exports):
            if parts.intersection(step.parts):
                take(step, machine.within(step.seconds * slowness), report)
    finally:
        exports.pool.shutdown(wait=False, cancel_futures=True)
        end_all()
    report.save(is_finished=True)
    print(f"\n{report.summary()}")
    return int(not report.has_passed())


def main() -> int:
    arguments = parse()
    if arguments.report:
        arguments.report.mkdir(parents=True, exist_ok=True)
    # A borrowed machine may clear the report's folder between two commands.
    kept = arguments.folder / "report"
    if arguments.background:
        words = [it for it in sys.argv[1:] if it not in ("--background", "--watch")]
        background.start(kept, [*words, "--report", str(kept)])
    if arguments.watch:
        status = background.watch(kept, arguments.watch_seconds)
        background.copy(kept, arguments.report)
        return status
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return 0 if arguments.background else run(arguments)


if __name__ == "__main__":
    sys.exit(main())
