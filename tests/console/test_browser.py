"""The console's views, used with the keyboard alone."""

import re

from playwright.sync_api import Page, expect

from rig import Rig, holds_for
from rig.console import Console

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def start(rig: Rig, page: Page, job=None, **console):
    served = Console(rig, {"jobs": {"work": job or rig.job()}}, **console)
    page.goto(served.url)
    return served.daemon


def press(within, name: str, role: str = "button") -> None:
    """With the keyboard, so that every test also shows that it is enough."""
    within.get_by_role(role, name=name, exact=True).press("Enter")


def test_a_dead_letter_with_html_shows_as_text_and_finishes_once_replayed(rig: Rig, page: Page):
    mended = rig.folder / "mended"
    script = f'test -e "{mended}" || {{ echo "{HTML}" >&2; exit 65; }}'
    handler = {"kind": "exec", "command": ["sh", "-c", script]}
    daemon = start(rig, page, {"queue": rig.queue, "handler": handler})
    rig.publish({"note": HTML, "big": 2**64 + 1}, message_id="<b>first</b>")
    rig.publish({}, message_id="second")
    daemon.wait_settled("dead", 2)

    press(page, "Dead letters", "link")
    page.get_by_role("searchbox", name="Id").fill("<b>first</b>")
    press(page, "Search")
    expect(page.get_by_text("1 of 2 dead letters match")).to_be_visible()
    letter = page.get_by_role("article")
    letter.locator("summary").press("Enter")
    expect(letter.locator("details pre").first).to_contain_text(f'"note": "{HTML}"')
    expect(letter.locator("details pre").first).to_contain_text(str(2**64 + 1))
    expect(letter.locator(".error")).to_contain_text(HTML)
    expect(letter.locator("img, script, code b")).to_have_count(0)

    mended.touch()
    press(letter, "Replay")
    daemon.wait_settled("done")
    press(page, "Search")
    expect(page.get_by_text("No match among 1 dead letter")).to_be_visible()

    page.get_by_role("searchbox", name="Id").fill("")
    press(page, "Search")
    press(page.get_by_role("article"), "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("status")).to_have_text("Deleted 1 dead letter.")
    press(page, "Search")
    expect(page.get_by_text("has no dead letters")).to_be_visible()
    press(page, "Overview", "link")
    expect(page.locator("#job-totals tbody td").nth(3)).to_have_text("1")


def test_a_queue_is_paused_and_resumed_across_two_replicas(rig: Rig, page: Page):
    replicas = [start(rig, page), rig.start()]
    expect(page.get_by_role("alert")).to_have_text("2 of 2 replicas ready")

    press(page, "Pause")
    expect(page.get_by_role("status")).to_have_text(f"Paused {rig.queue} on 2 replicas.")
    assert [replica.metric("queue_paused") for replica in replicas] == [1, 1]
    rig.amqp.publish_all(rig.queue, [{}] * 10)
    holds_for("no job to start", lambda: not rig.handler.started(), 1)

    # The page has been redrawn since, and the button has kept the focus.
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(f"Resumed {rig.queue} on 2 replicas.")
    rig.handler.wait_finished(10)


def test_the_holder_of_a_key_is_found_and_cancelled_and_its_waiter_commits(rig: Rig, page: Page):
    daemon = start(rig, page, rig.job(write=["${payload.key}"]))
    rig.publish({"key": HTML, "gate": "never"}, message_id="stuck")
    rig.handler.wait_started()
    rig.publish({"key": HTML, "add": 2**64 + 1}, message_id="next")

    press(page, "Locks", "link")
    cells = page.locator("#lock-list td")
    expect(cells).to_contain_text([HTML, "work stuck", "work next"])
    press(page, "Running", "link")
    press(page.get_by_role("row", name="stuck"), "Cancel")
    press(page.get_by_role("dialog"), "Cancel job")
    daemon.wait_settled("cancelled")
    daemon.wait_settled("done")

    press(page, "State", "link")
    page.get_by_role("textbox", name="Key").fill(HTML)
    press(page, "Look up")
    expect(page.locator("#state-value")).to_have_text(str(2**64 + 1))


def test_the_plots_follow_the_jobs(rig: Rig, page: Page):
    start(rig, page)
    throughput, _, latency = (page.locator(".legend").nth(plot) for plot in range(3))
    expect(throughput).to_have_text("0/s done")

    rig.amqp.publish_all(rig.queue, [{"sleep": 0.1}] * 50)

    expect(latency).to_have_text(re.compile(r"[\d.]+m?s p50[\d.]+m?s p99"))
    expect(page.locator("figure path").first).to_have_attribute("d", re.compile(r" (?!104)\d"))


def test_the_page_asks_for_the_token_and_says_when_its_replica_is_gone(rig: Rig, page: Page):
    daemon = start(rig, page, token="sesame")

    page.get_by_label("Token").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That is not the console's token.")
    page.get_by_label("Token").fill("sesame")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("1 of 1 replica ready")
    press(page, "Sign out")
    expect(page.get_by_role("alert")).to_have_text("Signed out.")
    page.get_by_label("Token").fill("sesame")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("1 of 1 replica ready")

    daemon.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_page_of_another_origin_can_neither_read_nor_act(rig: Rig, page: Page):
    daemon = start(rig, page)
    console = page.url
    page.goto(f"http://{daemon.address}/livez")

    outcomes = page.evaluate(
        """([api, body]) => Promise.allSettled([
            fetch(api + "status"),
            fetch(api + "pause", {method: "POST", body, mode: "no-cors"}),
            fetch(api + "pause", {method: "POST", body,
                                  headers: {"Content-Type": "application/json"}}),
        ]).then((all) => all.map((each) => each.status))""",
        [f"{console}api/", f'{{"queue": "{rig.queue}"}}'],
    )

    assert outcomes == ["rejected"] * 3
    assert rig.cli_json("status", "--json")[0]["queues"][0]["paused"] is False


def test_a_parent_shows_how_many_of_its_children_have_ended(rig: Rig, page: Page):
    daemon = start(rig, page)
    children = [{"job": "work", "payload": {}}, {"job": "work", "payload": {"gate": "never"}}]
    rig.publish({"reply": {"enqueue": children, "then": {"job": "work"}}}, message_id="p")
    daemon.wait_settled("done", 2)

    page.evaluate("location.hash = 'job?job=work&id=p'")
    expect(page.locator("#sightings")).to_contain_text("1 of 2 children have ended, 1 done")
