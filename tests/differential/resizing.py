"""Calls of a dynamic export with sizes of 0 and 1, and with sizes that disagree."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.export import ExportedProgram

from case import Inputs

#: New sizes, by the position of the input and of the dimension.
Sizes = dict[tuple[int, int], int]
MARGIN = 4096


def poisoned(tensor: Tensor) -> Tensor:
    """The same values and strides, amid bytes that would show in any result."""
    reach = 1 + sum(
        (max(n, 1) - 1) * it for n, it in zip(tensor.shape, tensor.stride(), strict=True)
    )
    room = torch.full(((2 * MARGIN + reach) * tensor.element_size(),), 0x7B, dtype=torch.uint8)
    return room.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), MARGIN).copy_(tensor)


def resized(make_inputs: Callable[[], Inputs], sizes: Sizes) -> Inputs:
    inputs = list(make_inputs())
    for (position, at), size in sizes.items():
        tensor = inputs[position]
        inputs[position] = tensor.index_select(at, torch.arange(size) % tensor.shape[at])
    return tuple(poisoned(it.contiguous()) for it in inputs)


def odd_sizes(program: ExportedProgram, usual: Inputs) -> Iterator[Sizes]:
    names = program.graph_signature.user_inputs
    examples = [it.meta["val"] for it in program.graph.nodes if it.name in names]
    sizes = {
        (position, at): size.node
        for position, example in enumerate(examples)
        for at, size in enumerate(example.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }
    places = defaultdict(list)
    for place, size in sizes.items():
        for symbol in size.expr.free_symbols:
            places[symbol].append(place)
    for symbols in [[it] for it in places] + [list(places)] * (len(places) > 1):
        for small in (0, 1):
            values = dict.fromkeys(symbols, small)
            changed = {place: size.expr.subs(values) for place, size in sizes.items()}
            yield {place: max(int(it), 0) for place, it in changed.items() if it.is_number}
    for tied in (it for it in places.values() if len(it) > 1):
        for place in (tied[0], tied[-1]):
            yield from ({place: size} for size in (0, 1, usual[place[0]].shape[place[1]] + 1, 300))


def odd_calls(
    program: ExportedProgram, make_inputs: Callable[[], Inputs]
) -> Iterator[Callable[[], Inputs]]:
    return (partial(resized, make_inputs, sizes) for sizes in odd_sizes(program, make_inputs()))
