"""time_calls.py RUNTIME: times calls of the files of stock_models.py.

RUNTIME is aotload or torch. Each line of stdin names a file, and is answered with a line of JSON
after a short burst of calls. So the runtimes can take turns, and meet the same noise.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

BURST_SECONDS = 0.25


def prepare(runtime: str, file: Path, inputs: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    if runtime == "torch":
        return partial(torch._inductor.aoti_load_package(str(file)), *inputs)
    import aotload

    return partial(aotload.load(file, backend="native"), *inputs)


@lru_cache(maxsize=1)
def warmed_up(runtime: str, file: Path) -> tuple[Callable[[], Any], float]:
    """A call, and the relative distance of its result from eager torch's."""
    inputs, expected = torch.load(file.with_suffix(".pt"))
    call = prepare(runtime, file, inputs)
    difference = torch.as_tensor(call()).double() - expected.double()
    call()
    return call, float(difference.norm() / expected.double().norm())


def main() -> None:
    for line in sys.stdin:
        call, error = warmed_up(sys.argv[1], Path(line.rstrip("\n")))
        times: list[float] = []
        while sum(times) < BURST_SECONDS:
            started = time.perf_counter()
            call()
            times.append(time.perf_counter() - started)
        # Its threads spin for a while, and must not take the next runtime's cores.
        time.sleep(0.1)
        print(json.dumps({"seconds": statistics.median(times), "error": error}), flush=True)


if __name__ == "__main__":
    main()
