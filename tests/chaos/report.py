"""What a chaos run prints."""

from collections import Counter

SHOWN_VIOLATIONS = 5


def show(title: str, counts: Counter[str]) -> None:
    print(title, *(f"{count:9,}  {name}" for name, count in counts.items()), sep="\n")


def show_broken(broken: dict[str, list[str]]) -> None:
    for rule, violations in broken.items():
        print(f"BROKEN: {rule.replace('_', ' ')} ({len(violations)})")
        print(*(f"  {text}" for text in violations[:SHOWN_VIOLATIONS]), sep="\n")
