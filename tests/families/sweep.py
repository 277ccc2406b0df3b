"""sweep.py [--eager] [FAMILY...]: exports tiny models, and compares them with transformers.

It prints a line for each family, by default all that transformers has, and fails if one is wrong.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from aotload_export.checkpoint import Checkpoint
from aotload_export.conversion import convert
from aotload_export.eager import Eager
from aotload_export.errors import ExportError, summary
from aotload_export.export import SAVINGS, export
from tiny import VOCABULARY, families, library, reference_model, save_tiny_model

#: They cross pages and windows.
LENGTHS = (23, 17, 6)
#: transformers cuts a recurrence into chunks of up to 64.
LENGTHS_WITH_STATE = (70, 17, 6)
#: Of a row's length.
TOLERANCE = 2e-4


def eager_logits(folder: Path, sequences: list[Tensor]) -> Tensor:
    """Of the graph that would be compiled."""
    graph = convert(Checkpoint(str(folder)).load())
    positions = torch.cat([torch.arange(len(it)) for it in sequences])
    owners = torch.cat([torch.full_like(it, at) for at, it in enumerate(sequences)])
    operators, rows = Eager(graph, positions, owners), torch.arange(len(positions))
    return graph.run(operators, torch.cat(sequences), positions, rows)


def compiled_logits(folder: Path, sequences: list[Tensor]) -> Tensor:
    from batches import logits_in_chunks  # only this needs the module aotload

    package = folder / "model.pt2"
    quicker = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": True,
    }
    with mock.patch.dict(SAVINGS, quicker):
        export(str(folder), package, "cpu", "fp32", None, None)
    first, *others = (logits_in_chunks(package, sequences, it, seed=it) for it in (1, 4, 23))
    if not all(torch.equal(first, it) for it in others):
        raise AssertionError("its logits depend on the batch")
    return first


def difference(found: Tensor, expected: Tensor) -> float:
    """The worst row's, relative to its length."""
    found, expected = found.clamp(min=-1e4), expected.clamp(min=-1e4)
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())


@torch.no_grad()
def outcome(family: str, folder: Path, *, is_eager: bool = False) -> tuple[str, str]:
    """One of "matches", "refused", "wrong" and "unbuilt", and the details."""
    try:
        save_tiny_model(folder, family)
        model = reference_model(folder)
    except Exception as error:  # its sizes need more than `tiny` knows
        return _by_usual_config(family, folder) or ("unbuilt", summary(error))
    has_state = any(isinstance(it, torch.nn.Conv1d) for it in model.get_decoder().modules())
    lengths = LENGTHS_WITH_STATE if has_state else LENGTHS
    sequences = [torch.randint(3, VOCABULARY, (it,)) for it in lengths]
    sequences[0][[9, 11]] = 2  # some n-grams stop at the end of a text
    try:
        found = (eager_logits if is_eager else compiled_logits)(folder, sequences)
    except ExportError as error:
        return _refusal(error)
    expected = torch.cat([model(it[None], use_cache=False).logits[0] for it in sequences])
    error_size = difference(found, expected)
    return "matches" if error_size < TOLERANCE else "wrong", f"{error_size:.0e}"


def _refusal(error: ExportError) -> tuple[str, str]:
    return "refused", str(error).rpartition("is not supported: ")[2]


def _by_usual_config(family: str, folder: Path) -> tuple[str, str] | None:
    """The refusal of its default configuration, which needs no weights."""
    try:
        library.CONFIG_MAPPING[family]().save_pretrained(folder)
        Checkpoint(str(folder))
    except ExportError as error:
        return _refusal(error)
    except Exception:  # it has no defaults
        return None
    return None


def report(family: str, is_eager: bool) -> bool:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            verdict, details = outcome(family, Path(folder), is_eager=is_eager)
        except Exception:  # neither a refusal nor a match
            verdict, details = "wrong", traceback.format_exc(-4)
    print(f"{family}\t{verdict}\t{details}", flush=True)
    return verdict != "wrong"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="leave out compiling, for speed")
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    arguments = parser.parse_args()
    library.logging.set_verbosity_error()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    first, *others = arguments.families or families()
    # The first imports what all need. Each other gets a process, since torch's caches only grow.
    is_right = report(first, arguments.eager)
    for family in others:
        if not (child := os.fork()):
            os._exit(0 if report(family, arguments.eager) else 1)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
            print(f"{family}\twrong\tsignal {-status}", flush=True)
        is_right &= status == 0
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
