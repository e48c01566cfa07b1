"""`answer = false`: a queue whose producers have another use for `reply_to`."""

import json

from rig import Rig


def test_only_enqueue_wait_is_answered(rig: Rig):
    daemon = rig.start(rig.config(queues={rig.queue: {"answer": False}}))
    answers = rig.new_queue("answers")
    rig.amqp.declare(answers, "classic")

    rig.amqp.publish_all(rig.queue, [{}, {"reply": {"outcome": "reject"}}], reply_to=answers)
    daemon.wait_settled("done")
    daemon.wait_settled("dead")

    assert rig.amqp.depth(answers) == 0
    assert rig.cli_json("enqueue", "work", json.dumps({"reply": {"result": 7}}), "--wait") == [7]
