"""Pairs of measurements, and their table in Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from commands import spread


class Sample(NamedTuple):
    work: str
    #: One with a slash is a rate, of which more is better.
    unit: str
    peer: str
    ours: float
    theirs: float


def median_text(values: Iterable[float]) -> str:
    """To three digits. Formatting twice turns 1.23e+03 into 1230."""
    rounded = float(f"{statistics.median(values):.3g}")
    return f"{rounded:g}"


def print_table(samples: Iterable[Sample]) -> None:
    rows = defaultdict(list)
    for work, unit, peer, ours, theirs in samples:
        rows[work, unit, peer].append((ours, theirs))
    print("\n| Work | Unit | aotload | Beside | Ratio (range) |\n" + "|---" * 5 + "|")
    for (work, unit, peer), pairs in rows.items():
        ratios = [ours / theirs if "/" in unit else theirs / ours for ours, theirs in pairs]
        own_median, peers_median = (median_text(side) for side in zip(*pairs, strict=True))
        cells = [work, unit, own_median, f"{peer}: {peers_median}", spread(ratios, 2)]
        print("|", " | ".join(cells), "|")
