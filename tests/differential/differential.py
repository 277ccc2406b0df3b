"""Compares aotload with eager torch on many small models. Any wrong answer or crash fails it."""

import argparse
import collections
import multiprocessing
import os
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from case import Case
from operator_cases import operator_cases
from signature_cases import KINDS, signature_cases
from verdict import FAULTS, export, judge

NOT_EXPORTED = "not exported"
SECONDS = 180
#: With its reason, and how the calls with odd sizes ended.
Verdict = tuple[str, str, collections.Counter[str]]
NO_CALLS: collections.Counter[str] = collections.Counter()


def in_child(work: Callable[[], Verdict], after_a_crash: str) -> Verdict:
    """A fork, so that a crash ends one case, and torch's imports are paid for once."""

    def child(pipe: Connection) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        try:
            pipe.send(work())
        except Exception as error:
            pipe.send((after_a_crash, repr(error), NO_CALLS))

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(writer,))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(SECONDS) else (after_a_crash, "it hung", NO_CALLS)
    except EOFError:
        process.join()
        return after_a_crash, f"exit status {process.exitcode}", NO_CALLS
    finally:
        process.kill()


def exported(make: Callable[[], Case], package: Path) -> Verdict:
    export(make(), package)
    return "exported", "", NO_CALLS


def verdict_on(make: Callable[[], Case], package: Path, arguments: argparse.Namespace) -> Verdict:
    refusal = package.with_suffix(".txt")
    if not package.exists() and not refusal.exists():
        verdict, reason, _ = in_child(partial(exported, make, package), NOT_EXPORTED)
        if verdict == NOT_EXPORTED:
            refusal.write_text(reason)
    if refusal.exists():
        return NOT_EXPORTED, refusal.read_text(), NO_CALLS
    return in_child(lambda: judge(make(), package, arguments.backend), "crashed")


def chosen_cases(arguments: argparse.Namespace) -> dict[str, Callable[[], Case]]:
    """Each kind of signature comes first, in f32, and then the rest in the seed's order."""
    cases = signature_cases() | operator_cases(arguments.seed)
    names = list(cases)
    rest = random.Random(arguments.seed).sample(names[len(KINDS) :], len(names) - len(KINDS))
    names = [it for it in names[: len(KINDS)] + rest if re.search(arguments.only, it)]
    part, parts = map(int, arguments.part.split("/"))
    return {name: cases[name] for name in names[: arguments.cases][part - 1 :: parts]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, help="how many; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for their names")
    parser.add_argument("--part", default="1/1", help="1/2 and 2/2 share them between two runs")
    parser.add_argument("--backend", choices=["native", "libtorch"])
    parser.add_argument("--folder", type=Path, help="keeps the exports for the next run")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    counts, ends = NO_CALLS.copy(), NO_CALLS.copy()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)) / f"{torch.__version__}-{arguments.seed}"
        folder.mkdir(parents=True, exist_ok=True)
        is_warm = False
        for name, make in chosen_cases(arguments).items():
            package = folder / f"{name.replace('.', '-')}.pt2"
            if not is_warm and not any(folder.glob(f"{package.stem}.*")):
                # The compiler's own start takes longer than a case, so the children inherit it.
                export(signature_cases()["empty-float32"](), Path(scratch) / "first.pt2")
                is_warm = True
            verdict, reason, own_ends = verdict_on(make, package, arguments)
            ends += own_ends
            counts[verdict] += 1
            print(f"{verdict}: {name} {' '.join(reason.split())[:300]}", flush=True)
    for what, counter in (("cases", counts), ("calls outside the export", ends)):
        print(f"{what}:", ", ".join(f"{count} {end}" for end, count in counter.most_common()))
    return int(any(counts[it] for it in FAULTS) or not counts["native"] + counts["libtorch"])


if __name__ == "__main__":
    sys.exit(main())
