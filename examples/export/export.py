"""Exports orders to a folder of CSV files, one page at a time."""

import csv
import time
from pathlib import Path
from typing import Any

import leasehold

PAGE = 20


def read_orders(after: int, total: int) -> list[tuple[int, str]]:
    """Stands for a query such as `WHERE id > %s ORDER BY id LIMIT 20` on a slow database."""
    time.sleep(0.05)
    return [(row, f"order {row}") for row in range(after + 1, min(after + PAGE, total) + 1)]


def write_page(folder: Path, orders: list[tuple[int, str]]) -> None:
    """A page's file is named after its first row, so writing it again changes nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{orders[0][0]:08}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(orders)


def export(request: dict[str, Any]) -> int:
    job = leasehold.current()
    folder = Path("exports", job.idempotency_key)
    last_row: int = job.checkpoint or 0
    print(f"starting after row {last_row}")
    while orders := read_orders(last_row, request["rows"]):
        write_page(folder, orders)
        last_row = orders[-1][0]
        job.save_checkpoint(last_row)
        job.report_progress(last_row, request["rows"], note=request["name"])
        if job.is_draining:
            raise leasehold.Defer(0)
    return last_row


leasehold.serve(export)
