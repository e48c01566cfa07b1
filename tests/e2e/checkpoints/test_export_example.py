"""The example of docs/long-jobs.md, through the deploys and crashes that it is meant for."""

import csv
import textwrap

from rig import ROOT, Rig, published, wait_for
from rig.console import Console

ROWS = 10_000
PAGE = 20
# The example reads a page in 50 ms at best.
ROWS_A_SECOND = 400


def test_an_export_finishes_through_ten_drains_and_ten_kills(rig: Rig):
    config = published.example(rig, "export")
    config["jobs"]["export"]["handler"]["env"] = {"PYTHONPATH": str(ROOT / "python")}
    sections = {"jobs": config["jobs"], "locks": {"lease": "4s"}}

    def rows_written():
        return PAGE * len(list(rig.folder.glob("exports/*/*.csv")))

    def shown_progress():
        runs = [run for replica in console.get("status")["replicas"] for run in replica["running"]]
        return [run["progress"] for run in runs if run.get("progress", {}).get("done", 0) > written]

    console, written = Console(rig, sections), 0
    rig.publish({"name": "may", "rows": ROWS})
    # The kills come in a row, which without new checkpoints would count as a crash loop.
    for is_kill in [False] * 10 + [True] * 10:
        # A run that is killed has more than a second's rows, so it cannot pass by redoing them all.
        goal = written + (ROWS_A_SECOND + 3 * PAGE if is_kill else 5 * PAGE)
        wait_for(f"row {goal}", lambda goal=goal: rows_written() >= goal)
        if written == 0:
            [progress] = wait_for("the console to show progress", shown_progress)
            assert (progress["total"], progress["note"]) == (ROWS, "may")
        if is_kill:
            console.daemon.kill()
        else:
            assert console.daemon.stop() == 0
        written = rows_written()

        console = Console(rig, sections)
        start = console.daemon.wait_log("starting after row")["message"]
        redone = written - int(start.split()[-1])
        assert 0 <= redone <= (ROWS_A_SECOND if is_kill else 0)

    wait_for("the export to end", lambda: console.daemon.settled("done"), timeout=120)
    pages = sorted(rig.folder.glob("exports/*/*.csv"))
    rows = [int(row) for page in pages for row, _ in csv.reader(page.read_text().splitlines())]
    assert rows == list(range(1, ROWS + 1))
    assert not any(daemon.logs("attempt failed") or daemon.logs("alone") for daemon in rig.daemons)


def test_the_guide_shows_the_examples_own_code():
    guide = (ROOT / "docs/long-jobs.md").read_text()
    shown = textwrap.dedent(guide.split("```python\n")[1].split("```")[0])
    assert shown in (ROOT / "examples/export/export.py").read_text()
