"""Calls a format 2 package as an engine would, with several sequences in pieces."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch import Tensor

import aotload

PAGE_TOKENS = 16
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def logits_in_chunks(
    package: Path, sequences: Sequence[Tensor], longest_chunk: int, seed: int = 0
) -> Tensor:
    """Of every token, in order. A call mixes chunks of some sequences, on shuffled pages."""
    model: Any = aotload.load(package)
    generator, metadata = random.Random(seed), model.get_metadata()
    width = -(-max(map(len, sequences)) // PAGE_TOKENS)
    pages = generator.sample(range(width * len(sequences)), width * len(sequences))
    page_table = torch.tensor(pages, dtype=torch.int32).view(-1, width)
    shape = (len(pages), PAGE_TOKENS, int(metadata["aotload.kv_elements"]))
    cache = torch.zeros(shape, dtype=DTYPES[metadata["aotload.kv_dtype"]])
    # Each sequence has two slots, and goes on in either. They start with what must not be read.
    state = torch.full((2 * len(sequences), _state_elements(package)), torch.nan)
    slots = torch.tensor([[-1, 2 * at] for at in range(len(sequences))], dtype=torch.int32)
    logits: list[list[Tensor]] = [[] for _ in sequences]
    while waiting := [at for at, it in enumerate(sequences) if len(logits[at]) < len(it)]:
        count = 1 if longest_chunk == 1 else generator.randint(1, len(waiting))
        places = [
            (at, position)
            for at in generator.sample(waiting, count)
            for position in range(len(sequences[at]))[len(logits[at]) :][
                : generator.randint(1, longest_chunk)
            ]
        ]
        owners, positions = torch.tensor(places, dtype=torch.int32).T.contiguous()
        tokens = torch.stack([sequences[at][position] for at, position in places]).int()
        rows = torch.arange(len(places), dtype=torch.int32).flip(0)
        inputs = (tokens, positions, rows, owners, page_table, cache)
        found = _tensor(model, *inputs, *(slots, state) * bool(state.numel()))
        for at in set(owners.tolist()):
            slots[at] = slots[at, 1] ^ torch.tensor([0, generator.randint(0, 1)])
        for (at, _), row in zip(places, found.flip(0), strict=True):
            logits[at].append(row)
    return torch.stack([row for rows in logits for row in rows])


def _state_elements(package: Path) -> int:
    with ZipFile(package) as archive:
        (name,) = (it for it in archive.namelist() if it.endswith("aotload_manifest.json"))
        states = json.loads(archive.read(name))["states"]
    return sum(it["elements"] for it in states if it["per"] == "sequence")


def _tensor(model: Callable[..., Any], *inputs: Tensor) -> Tensor:
    result = model(*inputs)
    return torch.as_tensor(result[0] if isinstance(result, list | tuple) else result)
