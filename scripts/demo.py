"""Runs three replicas on a private RabbitMQ and Redis. They move money while two of them are ended,
and then take orders through their life in order, one of which an operator has to mend."""

import argparse
import itertools
import json
import random
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack
from signal import Signals

from tqdm import tqdm

from rig import BINARY, Amqp, Config, Daemon, Handler, bank, free_port, wait_for
from rig.daemon import ROOT, environment, write_config
from rig.with_servers import private_servers

QUEUE = "bank"
AUDITS = "audits"
SHOP = "shop"
ORDERS = 200
REPLICAS = 3
TRANSFERS = 5000
STALL_SECONDS = 60


def order_job() -> Config:
    folder = ROOT / "examples" / "order"
    job: Config = tomllib.loads((folder / "leasehold.toml").read_text())["jobs"]["event"]
    job["handler"]["command"] = [sys.executable, str(folder / "orders.py")]
    return job


class Fleet:
    """The servers and the replicas, all of which end with `cleanup`."""

    def __init__(self, cleanup: ExitStack) -> None:
        print("Starting a private RabbitMQ and Redis")
        rabbitmq, redis = cleanup.enter_context(private_servers())
        self.cleanup = cleanup
        self.folder = rabbitmq.folder.parent
        self.amqp = Amqp(rabbitmq.url)
        self.replicas: list[Daemon] = []
        self.config: Config = {
            "namespace": "bank",
            "amqp": {"url": rabbitmq.url},
            "redis": {"url": redis.url},
            "admin": {"listen": "127.0.0.1:0"},
            "locks": {"lease": "3s"},
            "queues": {SHOP: {"ordered": True}},
            "jobs": {"transfer": bank.job(QUEUE) | {"commit": "grouped"}, "event": order_job()},
        }

    def start(self, first_replica: Config) -> None:
        """Starts the replicas; the first also gets the sections in `first_replica`."""
        print(f"Starting {REPLICAS} replicas")
        for number in range(1, REPLICAS + 1):
            config = self.config | (first_replica if number == 1 else {})
            config_file = write_config(self.folder / f"replica-{number}.toml", config)
            replica = Daemon(config_file, config_file.with_suffix(".log"))
            self.replicas.append(self.cleanup.enter_context(replica))
        for replica in self.replicas:
            replica.wait_ready()

    def unfinished(self, replicas: list[Daemon]) -> int:
        held = sum(each.metric("jobs_running") + each.metric("jobs_waiting") for each in replicas)
        return self.amqp.depth(QUEUE) + int(held) or self.amqp.delayed(QUEUE)

    def command(self, *arguments: str) -> str:
        command = [str(BINARY), *arguments, "--config", str(self.replicas[0].config_file)]
        return subprocess.check_output(command, env=environment(), text=True)

    def show(self, *arguments: str) -> None:
        print("\n$ leasehold", *arguments)
        print(self.command(*arguments), end="")

    def state(self, keys: list[str]) -> dict[str, object]:
        lines = self.command("state", "get", *keys).splitlines()
        return dict(zip(keys, map(json.loads, lines), strict=True))


def work_through_faults(fleet: Fleet) -> None:
    """Shows progress until no transfer is left, and ends a replica at each quarter."""
    live = list(fleet.replicas)
    faults = [
        (TRANSFERS // 4, Signals.SIGTERM, "it finishes its running jobs and hands back the rest"),
        (TRANSFERS // 2, Signals.SIGKILL, "its leases lapse and its jobs are delivered again"),
    ]
    finished, progressed = 0, time.monotonic()
    with tqdm(total=TRANSFERS, unit=" transfers", file=sys.stdout, disable=None) as bar:
        # A delivery on its way to a replica is counted nowhere, so the end has to last a moment.
        while finished < TRANSFERS or time.monotonic() < progressed + 1:
            now_finished = TRANSFERS - fleet.unfinished(live)
            if now_finished != finished:
                finished, progressed = now_finished, time.monotonic()
                bar.update(max(0, finished - bar.n))
            if time.monotonic() > progressed + STALL_SECONDS:
                sys.exit(f"No progress for {STALL_SECONDS} s:\n{live[0].output()[-3000:]}")
            if faults and finished >= faults[0][0]:
                _, signal, effect = faults.pop(0)
                bar.write(f"{signal.name} to replica {len(live)}: {effect}")
                live.pop().signal(signal)
            time.sleep(0.1)


def move_money(fleet: Fleet) -> None:
    transfers = bank.transfers(TRANSFERS)
    print(f"Publishing {TRANSFERS:,} transfers between {len(bank.ACCOUNTS)} accounts")
    fleet.amqp.publish_all(QUEUE, transfers)
    work_through_faults(fleet)

    expected = bank.balances(transfers)
    actual = fleet.state(list(expected))
    print(f"\n{'':12}{'expected':>10}{'actual':>10}")
    for key, balance in expected.items():
        verdict = "ok" if actual[key] == balance else "WRONG"
        print(f"{key:12}{balance:>10}{actual[key]!s:>10}  {verdict}")
    if actual != expected:
        sys.exit("\nSome balances are wrong.")
    print(f"\nEvery balance is exact after {TRANSFERS:,} transfers, a SIGTERM and a SIGKILL.")


def ship_orders(fleet: Fleet) -> None:
    """Order 81 has an event that the handler rejects, which halts that order and no other."""
    life = ["created", "paid", "shipped"]
    events = [{"order": order, "event": event} for order in range(ORDERS) for event in life]
    events.insert(81 * len(life) + 1, {"order": 81, "event": "refunded"})
    print(f"\nPublishing the events of {ORDERS} orders to an ordered queue; one of them is wrong")
    fleet.amqp.publish_all(SHOP, events)

    def wait_until_only(left: dict[str, str]) -> None:
        def unshipped() -> dict[str, object]:
            states = fleet.state([f"order:{order}" for order in range(ORDERS)])
            return {key: state for key, state in states.items() if state != "shipped"}

        wait_for("the orders to be shipped", lambda: unshipped() == left, STALL_SECONDS, every=0.2)

    wait_until_only({"order:81": "created"})
    wait_for("the halt", lambda: "halted" in fleet.command("order", "list", SHOP), every=0.2)
    print("All other orders are shipped. What happened to order 81?")
    fleet.show("job", "event", "81:shipped")
    fleet.show("dead", "summary", SHOP)
    fleet.show("dead", "purge", SHOP, "--id", "81:refunded", "--yes")
    wait_until_only({})
    print(f"\nAll {ORDERS} orders went from created to paid to shipped.")


def prove(fleet: Fleet) -> None:
    fleet.start({})
    move_money(fleet)
    ship_orders(fleet)


def watch(fleet: Fleet) -> None:
    """Slow audits hold accounts that transfers want, and a few jobs of each kind fail."""
    fleet.config["jobs"]["audit"] = {
        "queue": AUDITS,
        "read": ["account:${payload.accounts[*]}"],
        "retry": {"attempts": 3, "delay": "5s"},
        "handler": Handler(fleet.folder / "audits").config(),
    }
    console = f"127.0.0.1:{free_port()}"
    fleet.start({"console": {"listen": console}})
    print(f"\nConsole:  http://{console}/")
    print(f"Metrics:  http://{fleet.replicas[0].address}/metrics")
    print(f"Commands: {BINARY} status --config {fleet.replicas[0].config_file}")
    print("Ctrl-C stops everything.")

    for second in itertools.count():
        transfers = bank.transfers(random.randint(10, 30), seed=second)
        if second % 20 == 0:
            transfers[0]["amount"] = "a lot"
        fleet.amqp.publish_all(QUEUE, transfers)
        if second % 2 == 0:
            audit = {
                "accounts": random.sample(bank.ACCOUNTS, 2),
                "sleep": random.randint(1, 5),
                "fail": random.choices([0, 1, 3], weights=[15, 4, 1])[0],
            }
            fleet.amqp.publish(AUDITS, audit, message_id=f"audit-{second}")
        time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "--watch",
        action="store_true",
        help="instead, keep the fleet running under a gentle load, and print the console's address",
    )
    show = watch if parser.parse_args().watch else prove
    try:
        with ExitStack() as cleanup:
            show(Fleet(cleanup))
    except KeyboardInterrupt:
        print("\nStopped, and cleaned up.")
        sys.exit(130)


if __name__ == "__main__":
    main()
