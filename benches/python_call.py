"""Times a call that has next to nothing to compute, with torch's loader and with ours."""

import tempfile
import timeit
from functools import partial

import torch

import aotload

CALLS = 20_000


class AddOne(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


def main() -> None:
    x = torch.zeros(4)
    with tempfile.NamedTemporaryFile(suffix=".pt2") as package:
        program = torch.export.export(AddOne(), (x,))
        torch._inductor.aoti_compile_and_package(program, package_path=package.name)
        theirs, ours = torch._inductor.aoti_load_package(package.name), aotload.load(package.name)
        calls = {
            "torch": partial(theirs, x),
            "aotload with torch": partial(ours, x),
            "aotload with NumPy": partial(ours, x.numpy()),
        }
        for name, call in calls.items():
            seconds = min(timeit.repeat(call, number=CALLS, repeat=7)) / CALLS
            print(f"{name}: {seconds * 1e6:.1f} microseconds")


if __name__ == "__main__":
    main()
