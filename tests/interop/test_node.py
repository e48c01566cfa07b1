"""The Node example."""

from rig import Rig, published


def test_the_node_example_never_oversells_and_sends_a_receipt_for_each_sale(rig: Rig):
    daemon = rig.start(published.example(rig, "node"))
    rig.cli("state", "set", "stock:tea", "10")

    # U+2028 ends a line for some versions of Node's readline.
    body = '{"order_id": "o-%d", "sku": "tea", "count": 3, "note": "a\u2028b"}'
    rig.amqp.publish_all(rig.queue, [(body % n).encode() for n in range(5)], type="order")

    daemon.wait_settled("done", 3, job_name="receipt")
    daemon.wait_settled("dead", 2, job_name="order")
    assert rig.state("stock:tea") == 1
    assert len(daemon.logs("receipt for order", job="receipt")) == 3
    assert daemon.stop() == 0
