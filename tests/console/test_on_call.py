"""On call: the page tells the truth about the fleet, holds still, and fits a phone."""

import re

from playwright.sync_api import Page, expect

from rig import Rig
from rig.console import Console
from rig.letters import bury


def test_behind_a_relay_that_stalls_the_figures_are_marked_with_their_age(rig: Rig, page: Page):
    relay = rig.proxy(Console(rig).url)
    page.set_viewport_size({"width": 390, "height": 400})
    page.goto(relay.url)
    verdict = page.get_by_role("alert")
    expect(verdict).to_have_text("1 of 1 replica ready")
    page.locator("#replicas").scroll_into_view_if_needed()

    relay.silence()

    expect(verdict).to_contain_text(re.compile(r"Out of date by \d+s"))
    expect(verdict).to_be_in_viewport()
    expect(page.locator("#overview-view")).to_have_css("opacity", "0.45")
    relay.restore()
    expect(verdict).to_have_text("1 of 1 replica ready")


def test_the_top_line_tells_of_a_dead_replica_and_of_a_silent_broker(rig: Rig, page: Page):
    broker = rig.proxy(rig.amqp.url)
    console, other = Console(rig, {"amqp": {"url": broker.url}}), rig.start()
    page.goto(console.url)
    verdict = page.get_by_role("alert")
    expect(verdict).to_have_text("2 of 2 replicas ready")

    other.kill()
    expect(verdict).to_contain_text(f"/{other.process.pid} has been silent")
    broker.silence()
    expect(verdict).to_contain_text("RabbitMQ did not answer")


def test_the_top_line_tells_of_pools_that_are_full_and_start_nothing(rig: Rig, page: Page):
    page.goto(Console(rig, {"pool": {"concurrency": 2}}).url)

    rig.amqp.publish_all(rig.queue, [{"gate": "end"}] * 5)

    expect(page.get_by_role("alert")).to_contain_text("Every pool is full")
    rig.handler.open("end")
    expect(page.get_by_role("alert")).to_have_text("1 of 1 replica ready")


def test_no_row_moves_under_the_pointer_and_a_double_click_undoes_one_cancel(rig: Rig, page: Page):
    console = Console(rig)
    for name in ("a", "b", "c"):
        console.post("cancel", job="work", id=name)
    page.goto(f"{console.url}#jobs")
    ids = page.locator("#cancels tbody a")
    expect(ids).to_have_text(["c", "b", "a"])
    undo = page.locator("#cancels tbody tr").nth(1).get_by_role("button")
    undo.hover()
    before = undo.bounding_box()

    console.post("cancel", job="work", id="new")
    rig.publish({"gate": "never"})
    console.post("cancel", job="work", id="c", undo=True)
    expect(page.locator("#cancels .ended a")).to_have_text(["c"])
    expect(page.get_by_role("alert")).to_contain_text("New rows wait")
    assert undo.bounding_box() == before
    undo.dblclick()
    expect(page.get_by_role("dialog")).to_contain_text('Let work "b" run again?')
    page.get_by_role("button", name="Undo cancel").dblclick()

    expect(page.get_by_role("status")).to_have_text('work "b" may run again.')
    page.mouse.move(0, 0)
    expect(ids).to_have_text(["new", "a"])


def test_views_have_their_own_titles_and_a_dialog_does_not_outlive_back(rig: Rig, page: Page):
    console = Console(rig)
    page.goto(console.url)
    page.get_by_role("link", name="Running").click()
    expect(page).to_have_title(f"Running · {rig.namespace} · leasehold")
    page.locator("#cancel-form input").fill("a")
    page.get_by_role("button", name="Cancel this id").click()
    expect(page.get_by_role("dialog")).to_be_visible()

    page.evaluate("history.back()")

    expect(page).to_have_title(re.compile("^Overview"))
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert console.get("status")["cancels"] == 0


def test_every_view_fits_a_phone_and_a_long_line_is_shown_whole(rig: Rig, page: Page):
    console = Console(rig, {"jobs": {"work": rig.job(write=["account:a"], id="${payload.id}")}})
    long_id = "0b9c5b1e-6f0a-4c4e-9d55-3f6f1f1c2a77"
    rig.publish({"id": long_id, "gate": "never"})
    rig.amqp.publish_all(rig.queue, [{"id": f"w{n}"} for n in range(30)])
    bury(rig, range(60))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(console.url)
    overflowing = """() => [...document.querySelectorAll("body *:not(thead *, summary *, svg *)")]
        .filter((node) => node.getBoundingClientRect().right > 390.5)
        .map((node) => node.outerHTML)"""

    for view, last in {
        "overview": "Pause",
        "dead": "Showing 1 to 50",
        f"job?job=work&id={long_id}": "As of",
        "jobs": long_id,
    }.items():
        page.evaluate("(view) => location.hash = view", view)
        expect(page.locator("section:visible").get_by_text(last)).to_be_visible()
        assert page.evaluate(overflowing) == [], view
    assert page.locator("#running a").bounding_box()["height"] < 60

    page.get_by_role("link", name="Locks").click()
    page.get_by_role("link", name="and 10 more").click()
    expect(page.locator("#lock-list").get_by_text("work w29")).to_be_visible()
    assert page.evaluate(overflowing) == []
