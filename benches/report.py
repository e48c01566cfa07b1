"""Results as Markdown, for the terminal and for the generated parts of docs/performance.md."""

import os
import platform
import re
import statistics
import tomllib
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benches import chart, fair, nestjs, targets
from benches.contenders import ROOT
from benches.results import Results
from benches.scenarios import FAIR, SCENARIOS, Scenario

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"

HEADINGS = {
    "rate": "Jobs/s",
    "worker_cpu": "Worker µs/job",
    "broker_cpu": "Broker µs/job",
    "redis_cpu": "Redis µs/job",
    "early_peak": "Peak MiB, first tenth",
    "peak": "Peak MiB",
    "process_peak": "Largest process, MiB",
    "own": "Own memory, MiB",
    "round_trip": "Added round trip, ms",
    "last_cold": "Last cold job, ms",
    "last_job": "Last job, ms",
    "last_end": "Last job ended, ms",
    "at_once": "Waiting at once",
    "threads": "The child's threads",
    "child_peak": "The child's peak, MiB",
    "takeover": "Next job after, s",
    "p50": "p50, ms",
    "p99": "p99, ms",
    "first_job": "First job, ms",
    "idle": "Idle MiB",
    "record": "Redis bytes per remembered job",
    "last_small": "Last small job, s",
    "later_median": "Later job, median, ms",
    "later_worst": "Later job, worst, ms",
    "last_big": "Last big job, s",
    "set_aside": "All copied, s",
    "copies": "Copies per message",
    **{f"share_{ms}": f"{ms} ms, %" for ms in fair.SHARES_MS},
    "off_equal": "Furthest from equal, % of a share",
    "own_early": "Own MiB, first quarter",
    "own_late": "Own MiB, later",
    "of_allowed": "Of what the keys allow, %",
    "all_keys": "All keys started, s",
    "moves": "Moves per message",
}


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def with_spread(values: Sequence[float]) -> str:
    median = number(statistics.median(values))
    return f"{median} ({number(min(values))} to {number(max(values))})" if values[1:] else median


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. Columns are padded, so that it also reads in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(row: Sequence[str]) -> str:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))


def cell(results: Results, scenario: str, contender: str, figure: str) -> str:
    """A dash stands for a figure that this contender does not have."""
    try:
        return with_spread(results.values(scenario, contender, figure))
    except KeyError:
        return "-"


def scenario_tables(results: Results, scenarios: dict[str, Scenario]) -> str:
    parts = []
    for name, scenario in scenarios.items():
        if runs := results.runs.get(name):
            figures = list(dict.fromkeys(key for each in runs.values() for key in each[0]))
            rows = [["Contender", *(HEADINGS[figure] for figure in figures)]]
            for contender in runs:
                cells = (cell(results, name, contender, each) for each in figures)
                rows.append([contender, *cells])
            parts.append(f"### {scenario.title} (`{name}`)\n\n{table(rows)}")
    return "\n\n".join(parts)


def target_table(results: Results, aims: list[targets.Target]) -> str:
    rows = [
        [
            target.title,
            f"{value:.2f} {target.unit}",
            f"{target.side} {target.bound:g} {target.unit}",
            "met" if target.is_met(value) else "**missed**",
        ]
        for target, value in targets.measured(results, aims)
    ]
    return table([["Target", "Measured", "Aim", "Result"], *rows]) if rows else ""


def sizing(results: Results) -> str:
    """Empty unless both `locked` and `memory` were measured."""
    try:
        per_core = 1e6 / results.median("locked", "leasehold", "redis_cpu")
        record = results.median("memory", "leasehold", "record")
    except KeyError:
        return ""
    rows = [["Locked jobs/s", "Share of a Redis core", 'Redis MiB at `remember = "1h"`']]
    for rate in (100, 1_000, 10_000):
        rows.append([f"{rate:,}", f"{rate / per_core:.1%}", number(rate * 3600 * record / 2**20)])
    return (
        f"Redis does **{number(round(per_core, -2))} locked jobs per core-second**, and a "
        f"remembered job takes **{number(record)} bytes**. By arithmetic:\n\n{table(rows)}"
    )


def machine(command: str, servers: str) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = models[0] if models else platform.machine()
    cores = len(os.sched_getaffinity(0))
    return (
        f"Measured with `scripts/bench {command}` on {date.today()}, on {cores} "
        f"cores ({cpu}) that the workers and both servers share.\n{servers}, "
        f"Python {platform.python_version()}, Celery {version('celery')}"
    )


def conditions(servers: str) -> str:
    crates = tomllib.loads((ROOT / "benches/rust/Cargo.lock").read_text())["package"]
    apalis = next(crate["version"] for crate in crates if crate["name"] == "apalis-amqp")
    peers = f"Dramatiq {version('dramatiq')}, apalis-amqp {apalis}, {nestjs.versions()}"
    return f"{machine('--write', servers)}, {peers}."


def for_terminal(results: Results) -> str:
    parts = [
        scenario_tables(results, SCENARIOS | FAIR),
        sizing(results),
        target_table(results, targets.TARGETS + targets.FAIR_TARGETS),
    ]
    return "\n\n".join(filter(None, parts))


def write(results: Results, servers: str) -> None:
    picture = f"![Jobs a second for each contender, as in the tables below]({CHART.name})"
    summary = target_table(results, targets.TARGETS)
    sections = {
        "summary": f"{conditions(servers)}\n\n{picture}\n\n{summary}",
        "results": scenario_tables(results, SCENARIOS),
        "sizing": sizing(results),
    }
    CHART.write_text(chart.draw(results))
    fill(sections)


def write_fair(results: Results, servers: str) -> None:
    parts = [
        f"{machine('--only fair --write', servers)}.",
        target_table(results, targets.FAIR_TARGETS),
        scenario_tables(results, FAIR),
    ]
    fill({"fair": "\n\n".join(parts)})


def markers(name: str) -> tuple[str, str]:
    return f"<!-- generated: {name} -->", f"<!-- end: {name} -->"


def has_section(name: str) -> bool:
    return all(marker in PAGE.read_text() for marker in markers(name))


def fill(sections: dict[str, str]) -> None:
    page = PAGE.read_text()
    for name, text in sections.items():
        opening, closing = markers(name)
        start, end = page.index(opening) + len(opening), page.index(closing)
        page = f"{page[:start]}\n\n{text}\n\n{page[end:]}"
    PAGE.write_text(page)
