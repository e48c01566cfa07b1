"""The overview shows whose jobs wait, and how many jobs are set aside."""

from playwright.sync_api import Page, expect

from rig import Rig
from rig.console import Console

MARKUP = "<b>x</b>"


def test_the_tenants_with_the_most_waiting_are_listed_as_text(rig: Rig, page: Page):
    # The window has room for the whole backlog, so the replica sees every tenant.
    queue = {"fair_by": "${payload.tenant}", "prefetch": 100}
    page.goto(Console(rig, {"pool": {"concurrency": 2}, "queues": {rig.queue: queue}}).url)

    rig.amqp.publish_all(rig.queue, [{"tenant": MARKUP, "gate": "end"}] * 30)
    rig.handler.wait_started(2)
    rig.amqp.publish_all(rig.queue, [{"tenant": "acme", "gate": "end"}] * 10)
    rig.amqp.publish_all(rig.queue, [{"gate": "end"}] * 5)

    cells = page.locator("#queues .tenants td")
    expect(cells).to_have_text([MARKUP, "2", "28", "acme", "0", "10", "no tenant", "0", "5"])
    expect(page.locator("#queues b")).to_have_count(0)
    rig.handler.open("end")
    expect(cells).to_have_count(0)


def test_the_set_aside_count_and_the_tenants_follow_the_status(rig: Rig, page: Page):
    console = Console(rig, {"queues": {rig.queue: {"ordered": True}}})
    long_name = "t" * 200
    tenants = [
        {"tenant": MARKUP, "running": 2, "waiting": 1200},
        {"tenant": long_name, "running": 1, "waiting": 7},
        {"tenant": "", "running": 0, "waiting": 3},
    ]
    figures = {"ready": 1500, "set_aside": 1100, "tenants": tenants}

    def with_figures(route):
        status = route.fetch().json()
        [queue] = status["queues"]
        for key in ("ready", "set_aside", "tenants"):
            queue.pop(key, None)
        queue.update(figures)
        route.fulfill(json=status)

    page.route("**/api/status*", with_figures)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(console.url)
    ready = page.locator('#queues td[data-heading="Ready"]')
    cells = page.locator("#queues .tenants td")

    expect(ready).to_have_text("1,500 (1,100 set aside)")
    expect(cells).to_have_text([MARKUP, "2", "1,200", long_name, "1", "7", "no tenant", "0", "3"])
    expect(page.locator("#queues b")).to_have_count(0)
    expect(page.locator("#queues")).to_contain_text(f"{rig.queue} is ordered.")
    assert page.locator("#queues").evaluate("(card) => card.scrollWidth <= card.clientWidth")

    figures.update(set_aside=0, tenants=[])
    expect(ready).to_have_text("1,500")
    expect(page.locator("#queues .tenants")).to_have_count(0)
    figures.clear()
    expect(ready).to_have_text("?")
    page.unroute_all(behavior="ignoreErrors")
