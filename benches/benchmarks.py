"""Measures aotload beside its peers and this machine's limits, and prints a table.

The two sides of each ratio are measured one right after the other, several times over.
"""

import argparse
import os
import re
from pathlib import Path

import embedding
import engine
import hybrid
import loading
import scarce
import server
import speculation
import stock
import upload
from samples import print_table

BENCHMARKS = {"load": loading, "engine": engine, "server": server, "stock": stock, "upload": upload}
BENCHMARKS |= {"scarce": scarce, "hybrid": hybrid, "speculation": speculation}
BENCHMARKS |= {"embedding": embedding}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, module in BENCHMARKS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(samples=module.samples)
        command.add_argument("folder", type=Path, help="for the exports, which are reused and kept")
        command.add_argument("--rounds", type=int, default=5, help="how often each is measured")
        if module in (engine, server, hybrid, speculation):
            meaning = "its source, with its programs in build/bin"
            command.add_argument("--llama-cpp", type=Path, required=True, help=meaning)
        if module in (engine, hybrid):
            command.add_argument("--ik-llama-cpp", type=Path, required=True, help="the same")
    arguments = vars(parser.parse_args())
    arguments["folder"].mkdir(parents=True, exist_ok=True)
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(f"{len(os.sched_getaffinity(0))} CPUs of {cpu}")
    print_table(arguments.pop("samples")(**arguments))


if __name__ == "__main__":
    main()
