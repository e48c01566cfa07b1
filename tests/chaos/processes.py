"""A look at running processes, through Linux's /proc."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    # Empty for a zombie.
    command: str


def processes() -> Iterator[Process]:
    for folder in Path("/proc").glob("[0-9]*"):
        # It may exit while we look.
        with suppress(OSError):
            parent = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()[1]
            command = (folder / "cmdline").read_text(errors="replace").replace("\0", " ")
            yield Process(int(folder.name), int(parent), command)


def children(pid: int) -> list[Process]:
    return [process for process in processes() if process.parent == pid]
