"""The soak's verdict: whether what the daemon uses has levelled off."""

from collections.abc import Iterator, Sequence
from statistics import median

# By measure: the growth that counts as none, as a share and as a number.
TOLERANCES = {
    "memory (KiB)": (0.1, 0),
    "descriptors": (0, 2),
    "threads": (0, 2),
    "children": (0, 0),
    # The keys of receipts come and go.
    "Redis keys": (0, 2),
    "overdue records": (0, 20),
}

Sample = dict[str, int]


def quarters(samples: Sequence[Sample], measure: str) -> list[float]:
    """The median of each quarter of the run."""
    values, count = [sample[measure] for sample in samples], len(samples)
    return [median(values[count * n // 4 : count * (n + 1) // 4]) for n in range(4)]


def still_growing(samples: Sequence[Sample]) -> Iterator[str]:
    """The first quarter is for warming up; the last must be no higher than the second."""
    for measure, (share, number) in TOLERANCES.items():
        _, early, _, late = quarters(samples, measure)
        if late > early * (1 + share) + number:
            yield f"{measure} grew from {early:,.0f} to {late:,.0f}"
