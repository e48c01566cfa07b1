"""The main job: transfers across replicas, with every balance exact."""

import pytest

from rig import BINARY, EXAMPLES, Rig, bank, wait_for

LONG = 180

in_both_languages = pytest.mark.parametrize(
    ("binary", "config_file"),
    [(BINARY, "leasehold.toml"), (EXAMPLES / "bank", "rust.toml")],
    ids=["python", "rust"],
)


@in_both_languages
def test_transfers_published_twice_run_once_across_three_replicas(rig: Rig, binary, config_file):
    config = rig.config(jobs={"transfer": bank.job(rig.queue, config_file)})
    replicas = [rig.start(config, binary=binary) for _ in range(3)]
    transfers = bank.transfers(2000)

    # Half of the copies race their originals, and half come long after.
    twins = [copy for transfer in transfers[:1000] for copy in (transfer, transfer)]
    rig.amqp.publish_all(rig.queue, twins + transfers[1000:] * 2)

    def total(outcome: str) -> int:
        return sum(replica.settled(outcome) for replica in replicas)

    wait_for("4,000 deliveries", lambda: total("done") + total("duplicate") >= 4000, LONG, 0.5)
    assert [total(each) for each in ("done", "duplicate", "retried", "dead")] == [2000, 2000, 0, 0]
    assert all(replica.settled("done") > 0 for replica in replicas)
    assert [replica.stop() for replica in replicas] == [0, 0, 0]
    assert bank.stored_balances(rig) == bank.balances(transfers)
    assert rig.amqp.depth(rig.queue) == 0


@in_both_languages
def test_a_transfer_with_a_bad_amount_is_rejected_and_moves_nothing(rig: Rig, binary, config_file):
    rig.start(rig.config(jobs={"transfer": bank.job(rig.queue, config_file)}), binary=binary)

    rig.publish({"transfer_id": "t", "from": "a", "to": "b", "amount": "a lot"})

    [letter] = rig.amqp.take(rig.dead_queue)
    assert letter.headers["leasehold-reason"] == "rejected"
    assert (rig.state("account:a"), rig.state("account:b")) == (None, None)
