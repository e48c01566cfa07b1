"""The rules of receipts.lua, under seeded sequences of faults that a chaos run meets only rarely.

Redis runs the real rules. The broker, the replicas and the clock are a model, so that a receipt can
arrive at any later time, and a replica can go on with a delivery that the broker has taken back.
"""

import itertools
import json
import os
import random
from dataclasses import dataclass, field

import pytest

from rig import ROOT, Rig

SEEDS = 10 * int(os.environ.get("LEASEHOLD_TEST_SEEDS", "40"))
STEPS = 70
CONTENT = "content"
# Stands in for context.lua, and calls one function of receipts.lua.
SCRIPT = """
local now = tonumber(ARGV[2])
local context = {
  prefix = KEYS[1], session = ARGV[1], now = now, meta = { epoch = "0", taken_until = true },
  integer = function(number) return string.format("%d", number) end,
  number = function() return 0 end, set = function() end,
  next_token = function() return now * 1000 end,
}
local function import() return context end
local receipts = (function() RULES end)()
return cjson.encode({ answer = receipts[ARGV[3]](unpack(cjson.decode(ARGV[4]))) or false })
""".replace("RULES", (ROOT / "src/store/receipts/receipts.lua").read_text())


@dataclass(eq=False)
class Message:
    # A copy has the lineage of the delivery that made it.
    lineage: str | None = None
    is_redelivered: bool = False
    delivery: "Delivery | None" = None


@dataclass(eq=False)
class Replica:
    session: str
    last_heard: int
    channel: int = 0
    is_cut_off: bool = False
    deliveries: list["Delivery"] = field(default_factory=list)
    # The arguments of `receipts.update`, for each update that Redis has yet to get.
    unsent: list[tuple] = field(default_factory=list)


@dataclass(eq=False)
class Delivery:
    message: Message
    holder: str
    lineage: str
    origin: str
    is_redelivery: bool
    is_unmatched: bool
    time: int = 0
    undecided_since: int = 0
    # The broker had not taken it back by the time that Redis had its receipt.
    may_start: bool = False
    # It is "sent", "held", "settled" and "acked", in this order.
    stage: str = "sent"

    def receipt(self, kind: str = "") -> str:
        return f"{self.lineage} {self.time} {self.holder} {self.origin} {kind}".strip()


class Fleet:
    """Two replicas, and equal messages of a job that is not remembered."""

    def __init__(self, rig: Rig, seed: int, messages: int, has_id: bool) -> None:
        self.commits, self.letters, self.steps = 0, 0, []
        self._redis, self._script = rig.redis, rig.redis.register_script(SCRIPT)
        self._prefix = f"{{{rig.namespace}}}:{seed}:"
        self._rng, self._names = random.Random(seed), itertools.count()
        self._has_id, self._unsent_messages, self._now = has_id, messages, 1_000_000
        self._queue: list[Message] = []
        self._replicas = [self._new_replica(), self._new_replica()]

    def suffer_faults(self) -> None:
        faults = {
            self._pass_time: 4,
            self._report: 4,
            self._receive: 6,
            self._advance: 8,
            self._lose_channel: 2,
            self._notice_lost_channel: 2,
            self._toggle_link_to_redis: 1,
            self._crash: 0.5,
        }
        for step in self._rng.choices(list(faults), list(faults.values()), k=STEPS):
            step(self._rng.choice(self._replicas))

    def finish(self) -> None:
        for replica in self._replicas:
            replica.is_cut_off = False
            self._notice_lost_channel(replica)
        steps = self._pass_time, self._report, self._receive, self._advance
        for _, step, replica in itertools.product(range(200), steps, self._replicas):
            if not self._queue and not self._unsent_messages:
                return
            step(replica)
        pytest.fail("a message waits for ever:\n" + "\n".join(self.steps))

    def _new_replica(self) -> Replica:
        return Replica(f"s{next(self._names)}", self._now)

    def _note(self, text: str) -> None:
        self.steps.append(f"{self._now} {text}")

    def _call(self, replica: Replica, function: str, *arguments):
        arguments = [replica.session, self._now, function, json.dumps(arguments)]
        return json.loads(self._script([self._prefix], arguments))["answer"]

    def _add(self, replica: Replica, delivery: Delivery, kind: str) -> None:
        replica.unsent.append((["0", delivery.receipt(kind)], [], []))

    def _pass_time(self, replica: Replica) -> None:
        self._now += self._rng.choice([1, 100, 700, 2500])

    def _report(self, replica: Replica) -> None:
        if replica.is_cut_off:
            return
        self._redis.zadd(f"{self._prefix}replicas", {replica.session: self._now + 5000})
        replica.last_heard = self._now
        for update in replica.unsent:
            self._note(f"Redis gets {update}")
            self._call(replica, "update", *update)
        replica.unsent.clear()
        for delivery in replica.deliveries:
            is_current = delivery.message.delivery is delivery
            has_receipt = delivery.stage == "held" and not delivery.is_unmatched
            delivery.may_start |= is_current and has_receipt

    def _receive(self, replica: Replica) -> None:
        if self._unsent_messages and self._rng.random() < 0.5:
            self._unsent_messages -= 1
            self._queue.append(Message())
        ready = [message for message in self._queue if not message.delivery]
        if not ready or any(it.message.delivery is not it for it in self._unacked(replica)):
            return
        message, name = self._rng.choice(ready), next(self._names)
        message.delivery = Delivery(
            message,
            holder=f"{replica.session}.{replica.channel}.{name}",
            lineage=message.lineage or f"{CONTENT} {name}",
            origin="copy" if message.lineage else "first",
            is_redelivery=message.is_redelivered,
            is_unmatched=message.is_redelivered and not message.lineage,
        )
        self._note(f"{message.delivery.holder} is sent, redelivered: {message.is_redelivered}")
        replica.deliveries.append(message.delivery)
        if self._rng.random() < 0.8:
            self._read(replica, message.delivery)

    def _read(self, replica: Replica, delivery: Delivery) -> None:
        delivery.stage, delivery.time = "held", replica.last_heard
        if not delivery.is_unmatched:
            self._add(replica, delivery, "held")

    def _unacked(self, replica: Replica) -> list[Delivery]:
        return [delivery for delivery in replica.deliveries if delivery.stage != "acked"]

    def _advance(self, replica: Replica) -> None:
        if not replica.deliveries:
            return
        delivery = self._rng.choice(replica.deliveries)
        if delivery.stage == "sent":
            self._read(replica, delivery)
        elif delivery.stage == "acked":
            self._release(replica, delivery)
        elif delivery.stage != "held":
            self._ack(replica, delivery)
        elif not replica.is_cut_off:
            self._report(replica)
            if delivery.is_unmatched:
                self._match(replica, delivery)
            elif delivery.may_start:
                self._run(replica, delivery)
            self._report(replica)

    def _match(self, replica: Replica, delivery: Delivery) -> None:
        request = {
            "content": CONTENT,
            "id": delivery.lineage.split()[1],
            "holder": delivery.holder,
            "since": delivery.undecided_since,
            "has_id": self._has_id,
        }
        found = self._call(replica, "match", request)
        self._note(f"{delivery.holder} is matched as {found}")
        if "lineage" not in found:
            delivery.undecided_since = found["time"]
            return
        delivery.lineage, delivery.time = found["lineage"], found["time"]
        delivery.is_unmatched = False
        if found["is_maybe_done"]:
            self.letters += 1
            delivery.stage = "settled"

    def _run(self, replica: Replica, delivery: Delivery) -> None:
        if self._call(replica, "is_taken", delivery.holder):
            self._lose_channel(replica)
            self._notice_lost_channel(replica)
            return
        delivery.stage = "settled"
        if self._call(replica, "find", delivery.lineage) is not False:
            if delivery.origin == "first":
                self._add(replica, delivery, "done")
        elif self._rng.random() < 0.4:
            self._add(replica, delivery, "copied")
            self._queue.append(Message(delivery.lineage))
        else:
            self._note(f"{delivery.holder} commits")
            self._add(replica, delivery, "done")
            self.commits += 1

    def _ack(self, replica: Replica, delivery: Delivery) -> None:
        if delivery.message.delivery is delivery:
            self._note(f"{delivery.holder} is acked")
            self._queue.remove(delivery.message)
            delivery.stage = "acked"
            if delivery.origin == "first" and not self._has_id:
                self._add(replica, delivery, "acked")

    def _release(self, replica: Replica, delivery: Delivery) -> None:
        replica.deliveries.remove(delivery)
        replica.unsent.append(([], [], [[delivery.receipt(), False, delivery.is_redelivery]]))

    def _lose_channel(self, replica: Replica) -> None:
        for delivery in self._unacked(replica):
            if delivery.message.delivery is delivery:
                self._note(f"{delivery.holder} is taken back")
                delivery.message.delivery, delivery.message.is_redelivered = None, True

    def _notice_lost_channel(self, replica: Replica) -> None:
        if any(it.message.delivery is not it for it in self._unacked(replica)):
            for delivery in replica.deliveries:
                if delivery.stage != "sent" and not delivery.is_unmatched:
                    self._add(replica, delivery, "ended")
            replica.deliveries.clear()
            replica.channel += 1

    def _toggle_link_to_redis(self, replica: Replica) -> None:
        replica.is_cut_off = not replica.is_cut_off

    def _crash(self, replica: Replica) -> None:
        self._note(f"{replica.session} crashes")
        self._lose_channel(replica)
        self._replicas[self._replicas.index(replica)] = self._new_replica()


@pytest.mark.parametrize("has_id", [False, True], ids=["no-id", "id"])
@pytest.mark.parametrize("messages", [1, 2, 3])
def test_no_order_of_faults_makes_more_commits_than_messages(rig: Rig, messages, has_id):
    for seed in range(SEEDS):
        fleet = Fleet(rig, seed, messages, has_id)

        fleet.suffer_faults()
        fleet.finish()

        story = "\n".join([f"seed {seed}", *fleet.steps])
        assert fleet.commits <= messages, story
        assert fleet.commits + fleet.letters >= 1, story


@pytest.mark.parametrize("kinds", [["held", "kept"], ["held", "copied"]], ids=" ".join)
def test_a_late_receipt_of_a_copy_yields_to_the_lineage_that_a_redelivery_began(rig: Rig, kinds):
    """The late delivery sends no copy, as it finds that the broker has taken its message back."""
    prefix, script = f"{{{rig.namespace}}}:", rig.redis.register_script(SCRIPT)
    late = [f"{CONTENT} a1 1000 late.0.1 first {kind}" for kind in ("held", "copied", "ended")]
    begun = [f"{CONTENT} b1r 5000 other.0.1 first {kind}" for kind in kinds]
    rig.redis.zadd(f"{prefix}receipts", dict.fromkeys(late + begun, 0))
    request = {"content": CONTENT, "id": "c1", "holder": "own.0.1", "since": 0, "has_id": True}

    def match(now):
        return json.loads(script([prefix], ["own", now, "match", json.dumps([request])]))["answer"]

    rig.redis.zadd(f"{prefix}replicas", {"other": 15_000})
    assert "lineage" not in match(10_000), "the other replica may still run the message"
    assert match(20_000)["lineage"] == f"{CONTENT} b1r"


class History:
    """Scripted deliveries of equal messages of a job that has an id and is not remembered.

    Each delivery has a replica of its own, with the same name, which is dead unless it reports.
    """

    def __init__(self, rig: Rig) -> None:
        self._redis, self._script = rig.redis, rig.redis.register_script(SCRIPT)
        self._prefix = f"{{{rig.namespace}}}:"
        self._stems: dict[str, str] = {}
        self._since: dict[str, int] = {}

    def _call(self, name: str, now: int, function: str, *arguments):
        arguments = [name, now, function, json.dumps(arguments)]
        return json.loads(self._script([self._prefix], arguments))["answer"]

    def report(self, name: str, now: int) -> None:
        self._redis.zadd(f"{self._prefix}replicas", {name: now + 5000})

    def receive(self, name: str, now: int) -> None:
        self._stems[name] = f"{CONTENT} {name} {now} {name}.0.1 first"

    def note(self, name: str, now: int, *kinds: str) -> None:
        added = [part for kind in kinds for part in ("0", f"{self._stems[name]} {kind}")]
        assert not self._call(name, now, "update", added, [], []), f"{name} is taken"

    def release(self, name: str, now: int) -> None:
        self._call(name, now, "update", [], [], [[self._stems[name], False, name in self._since]])

    def match(self, name: str, now: int) -> str | None:
        """Returns the id of the redelivery's lineage, or None if it must wait."""
        holder, since = f"{name}.0.1", self._since.get(name, 0)
        request = {"content": CONTENT, "id": name, "holder": holder, "since": since, "has_id": True}
        found = self._call(name, now, "match", request)
        self._since[name] = found["time"]
        if "lineage" not in found:
            return None
        self._stems[name] = f"{found['lineage']} {found['time']} {holder} first"
        return found["lineage"].split()[1]


@pytest.fixture(params=["after crashes", "at once"])
def stale_copy(rig: Rig, request: pytest.FixtureRequest) -> History:
    """A message has committed, and has left the receipt of a copy that was never sent."""
    history = History(rig)
    history.receive("a", 1000)
    assert history.match("b", 5000) == "br"
    if request.param == "at once":
        history.note("b", 5000, "done")
        history.release("b", 6000)
        history.note("a", 15_000, "held", "copied", "ended")
    else:
        history.note("b", 5000, "copied")
        assert history.match("c", 10_000) == "br"
        history.note("a", 15_000, "held", "copied", "ended")
        assert history.match("d", 20_000) == "br"
        history.note("d", 20_000, "done")
        history.release("d", 21_000)
    return history


@pytest.mark.parametrize("effect", ["done", "copied"])
def test_a_stale_receipt_of_a_copy_yields_to_the_effect_of_an_equal_message(stale_copy, effect):
    stale_copy.receive("e", 30_000)
    stale_copy.note("e", 30_000, "held", effect)

    assert stale_copy.match("f", 40_000) == "e"
    assert stale_copy.match("g", 50_000) == "e", "a second crash changes nothing"


def test_a_stale_receipt_of_a_copy_does_not_end_the_wait_for_a_live_delivery(stale_copy):
    stale_copy.receive("e", 30_000)
    stale_copy.note("e", 30_000, "held")
    stale_copy.report("e", 30_000)

    assert stale_copy.match("f", 31_000) is None
    stale_copy.note("e", 31_000, "done", "ended")
    assert stale_copy.match("f", 31_100) == "e"


def test_a_late_receipt_of_a_copy_is_continued_if_no_other_lineage_has_had_an_effect(rig: Rig):
    """The copy may have been sent after all."""
    history = History(rig)
    history.receive("z", 1000)
    assert history.match("b", 5000) == "br"
    history.note("z", 6000, "held", "copied", "ended")

    assert history.match("c", 10_000) == "z"


@pytest.mark.parametrize("is_acked", [False, True], ids=["same message", "equal message"])
def test_a_redelivery_waits_for_a_lineage_that_was_begun_while_it_waited(rig: Rig, is_acked):
    """A stalled replica can ask about a message later than the replica that has it now."""
    history = History(rig)
    history.receive("e", 1000)
    history.note("e", 1000, "held")
    history.report("e", 5000)
    assert history.match("r", 5000) is None
    assert history.match("s", 5100) is None
    history.release("e", 5200)
    history.report("s", 5300)
    assert history.match("s", 5300) == "sr"

    assert history.match("r", 5400) is None
    history.note("s", 5500, "copied")
    if is_acked:
        history.release("s", 5600)
        assert history.match("r", 5700) == "rr"
    else:
        assert history.match("r", 10_000) == "sr"
        history.note("r", 10_000, "copied")
        assert history.match("t", 20_000) == "sr"
