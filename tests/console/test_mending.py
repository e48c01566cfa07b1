"""After a bad deploy: the page changes exactly the letters that it has shown."""

import re

from playwright.sync_api import Page, expect

from rig import Rig
from rig.console import Console
from rig.letters import ERRORS, bury, numbers_in


def button(within, name: str):
    return within.get_by_role("button", name=name, exact=True)


def agree(page: Page, verb: str, question: str) -> None:
    expect(page.get_by_role("dialog")).to_contain_text(question)
    button(page.get_by_role("dialog"), verb).dblclick()


def paused(rig: Rig) -> Console:
    console = Console(rig)
    console.post("pause", queue=rig.queue)
    return console


def test_one_error_is_replayed_and_another_deleted_while_new_letters_arrive(rig: Rig, page: Page):
    console = paused(rig)
    bury(rig, reversed(range(2100)))
    page.goto(f"{console.url}#dead")
    expect(page.locator("#groups td.count")).to_have_text(["700"] * 3)
    expect(page.get_by_role("article").first).to_contain_text("j0")
    bury(rig, range(2100, 2130))
    toast = page.get_by_role("status")

    button(page.get_by_role("row", name=ERRORS[0]), "Replay").dblclick()
    agree(
        page,
        "Replay",
        f'700 dead letters of {rig.queue} with job "work" and reason "exhausted" and error "bank',
    )
    expect(toast).to_have_text("Replayed 700 dead letters.")
    button(page.get_by_role("row", name=ERRORS[1]), "Delete").click()
    agree(page, "Delete", ERRORS[1])
    expect(toast).to_have_text("Deleted 700 dead letters.")

    assert numbers_in(rig, rig.queue) == list(range(0, 2100, 3))
    assert numbers_in(rig, rig.dead_queue) == [*range(2, 2100, 3), *range(2100, 2130)]
    button(page, "Delete all 700").click()
    agree(page, "Delete", "Delete 700 dead letters")
    expect(page.locator("#groups td.count")).to_have_text(["0 of 700"] * 3)
    assert numbers_in(rig, rig.dead_queue) == list(range(2100, 2130))


def test_a_filtered_page_is_deleted_as_shown_and_a_double_click_replays_one_job(
    rig: Rig, page: Page
):
    console = paused(rig)
    bury(rig, reversed(range(1200)))
    page.goto(f"{console.url}#dead?error=timeout")
    expect(page.get_by_label("Error contains")).to_have_value("timeout")
    button(page, "Next").click()
    expect(page.get_by_text("Showing 51 to 100 of 400")).to_be_visible()

    replay = button(page.get_by_role("article").first, "Replay")
    replay.dblclick()
    expect(page.get_by_role("article").first).to_contain_text("gone")
    expect(replay).to_be_focused()
    button(page, "Delete these 49").click()
    # The answer is lost on its way, so the operator tries again.
    page.route("**/purge", lambda route: (route.fetch(timeout=0), route.abort()), times=1)
    agree(page, "Delete", f'49 dead letters of {rig.queue} with error "timeout"')
    expect(page.get_by_role("status")).to_contain_text("does not answer")
    expect(button(page, "Delete these 0")).to_be_disabled()

    assert numbers_in(rig, rig.queue) == [150]
    assert numbers_in(rig, rig.dead_queue) == [
        n for n in range(1200) if n % 3 or not 150 <= n < 300
    ]


def test_a_letter_shows_every_digit_of_its_headers_and_that_its_body_is_binary(
    rig: Rig, page: Page
):
    console = Console(rig)
    rig.amqp.publish(rig.dead_queue, b"\xff\x00", headers={"order": 2**62 + 1})
    page.goto(f"{console.url}#dead")

    page.get_by_text("(binary, 2 bytes)").click()

    expect(page.get_by_role("article")).to_contain_text(f'"order": {2**62 + 1}')


def test_a_delayed_job_is_found_by_its_id_and_run_now(rig: Rig, page: Page):
    job = rig.job(write=["a"], history=5, retry={"delay": "1h", "max_delay": "1h"})
    console = Console(rig, {"jobs": {"work": job}})
    rig.publish({"fail": 1, "add": 2**64 + 1}, message_id="order 81")
    console.daemon.wait_settled("retried")
    page.goto(f"{console.url}#locks")

    page.get_by_label("Id to find").fill("order 81 ")
    button(page, "Find").click()
    expect(page.locator("#sightings")).to_contain_text(
        re.compile("attempt 2 is next.*failed attempt 1")
    )
    page.get_by_role("link", name="Open").click()
    button(page.get_by_role("article"), "Run").click()

    console.daemon.wait_settled("done")
    page.goto(f"{console.url}#state?key=a")
    expect(page.locator("#history tbody tr")).to_contain_text(
        re.compile(f"work order 81.*{2**64 + 1}")
    )


def test_a_late_answer_is_not_shown_under_another_key(rig: Rig, page: Page):
    console = Console(rig)
    for key in ("slow", "fast"):
        rig.cli("state", "set", key, f'"of {key}"')
    held = []
    page.route("**/state?key=slow", lambda route: held.append(route))
    with page.expect_request("**/state?key=slow"):
        page.goto(f"{console.url}#state?key=slow")

    page.get_by_role("textbox", name="Key").fill("fast")
    button(page, "Look up").click()
    expect(page.locator("#state-value")).to_have_text('"of fast"')
    with page.expect_response("**/state?key=slow"):
        held[0].continue_()

    with page.expect_response("**/status?"):
        pass
    assert page.locator("#state-value").inner_text() == '"of fast"'


def test_a_halted_key_leads_to_its_letter_and_is_skipped_once(rig: Rig, page: Page):
    sections = {"jobs": {"work": rig.job(write=["a"])}, "queues": {rig.queue: {"ordered": True}}}
    console = Console(rig, sections)
    for name in ("first", "second"):
        rig.publish({"reply": {"outcome": "reject", "error": name}}, message_id=name)
    rig.publish({}, message_id="third")
    page.goto(console.url)
    expect(page.get_by_role("alert")).to_contain_text("halt their keys")
    expect(page.get_by_text("Its sequencer is")).to_contain_text(f"/{console.daemon.process.pid}")

    button(page.get_by_role("row", name="work first"), "Skip").dblclick()
    agree(page, "Skip", "pass work first")
    console.daemon.wait_settled("dead", 2)
    again = {"queue": rig.queue, "key": "a", "job": "work", "id": "first"}
    assert "no longer first" in console.call("order/skip", again)[1]["error"]
    assert "give `job`" in console.call("order/skip", again | {"job": None})[1]["error"]
    page.mouse.move(0, 0)
    page.get_by_role("row", name="work second").get_by_role("link", name="halted").click()
    expect(page.get_by_role("article")).to_contain_text(["second"])
    assert console.daemon.settled("done") == 0
    button(page.get_by_role("article"), "Delete").click()
    agree(page, "Delete", 'id "second"')

    console.daemon.wait_settled("done")


def test_a_job_that_may_have_taken_effect_is_replayed_only_after_a_second_question(
    rig: Rig, page: Page
):
    console = paused(rig)
    bury(rig, range(2))
    rig.amqp.publish(rig.dead_queue, {"n": 2}, headers={"leasehold-reason": "uncommitted"})
    page.goto(f"{console.url}#dead")

    button(page, "Replay all 3").click()
    agree(page, "Replay", "Replay 3 dead letters")
    expect(page.get_by_role("dialog")).to_contain_text("may have taken effect")
    assert numbers_in(rig, rig.queue) == [0, 1]
    agree(page, "Replay anyway", "1 job with the reason")

    expect(page.get_by_role("status")).to_have_text("Replayed 3 dead letters.")
    assert numbers_in(rig, rig.queue) == [0, 1, 2]
