"""A long job's progress shows among the running jobs and on its own page."""

import json

from playwright.sync_api import Page, expect

from rig import Rig, wait_for
from rig.console import Console

NOTE = "<b>orders</b> of May"


def test_progress_shows_as_a_bar_and_as_text_and_the_checkpoint_has_every_digit(
    rig: Rig, page: Page
):
    console = Console(rig, {"jobs": {"work": rig.job(id="${payload.id}")}})
    progress = {"done": 5000, "total": 40000.0, "note": NOTE}
    # The child's first job has the `seq` 1.
    line = json.dumps({"seq": 1, "checkpoint": {"after": 2**64 + 1}, "progress": progress})
    rig.publish({"id": "may", "print": line, "gate": "end"})

    page.goto(f"{console.url}#jobs")
    expect(page.locator("#running .progress")).to_have_text(f"5,000 of 40,000, {NOTE}")
    expect(page.locator("#running progress")).to_have_js_property("position", 0.125)
    wait_for("the checkpoint", lambda: "checkpoint" in console.get("job", job="work", id="may"))

    page.locator("#running").get_by_role("link", name="may").click()
    expect(page.locator("#sightings [data-key=running]")).to_contain_text("5,000 of 40,000")
    expect(page.locator("#sightings [data-key=saved] pre")).to_contain_text(str(2**64 + 1))
    expect(page.locator("#sightings b")).to_have_count(0)
