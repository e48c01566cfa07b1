"""The jobs of leasehold.toml. The search index is an SQLite file."""

import csv
import sqlite3
from collections import Counter
from pathlib import Path
from typing import Any

import leasehold

ROWS_IN_A_PART = 4
Row = dict[str, str]

database = sqlite3.connect("search.db", timeout=30)
database.execute("CREATE TABLE IF NOT EXISTS products (sku TEXT PRIMARY KEY, name TEXT)")


def start_import(payload: Row) -> None:
    job = leasehold.current()
    with open(payload["file"], newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for start in range(0, len(rows), ROWS_IN_A_PART):
        job.enqueue("part", rows[start : start + ROWS_IN_A_PART])
    job.then("report", payload)


def part(rows: list[Row]) -> int:
    if not all(row["sku"] for row in rows):
        raise leasehold.Reject("a row has no sku")
    for row in rows:
        leasehold.current().enqueue("index", row)
    return len(rows)


def index(rows: list[Row]) -> list[Exception | None]:
    with database:
        named = [row for row in rows if row["name"]]
        database.executemany("REPLACE INTO products VALUES (:sku, :name)", named)
    leasehold.current().enqueue("sitemap", None)
    return [None if row["name"] else leasehold.Reject("a product needs a name") for row in rows]


def sitemap(_: None) -> None:
    skus = database.execute("SELECT sku FROM products ORDER BY sku")
    Path("sitemap.txt").write_text("".join(f"/products/{sku}\n" for (sku,) in skus))


def report(payload: Row) -> None:
    job = leasehold.current()
    summary = {
        "rows": sum(child.result or 0 for child in job.children),
        "parts": Counter(child.outcome for child in job.children),
    }
    job.state[f"report:{payload['file']}"] = summary
    job.publish("amq.topic", "catalog.imported", summary)


def alert(dead: dict[str, Any]) -> None:
    print(f"{dead['job']} gave up on {dead['payload']}: {dead['error']}")


leasehold.serve({"import": start_import}, part, index, sitemap, report, alert)
