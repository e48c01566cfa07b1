"""Keeps a job from being acked after it has committed and has sent its other outputs."""

from rig.daemon import Daemon
from rig.rig import Rig


class RefusedEvent:
    """The job needs `exchange` in its `publish_to`, and `message` last in its reply's `publish`."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self._queue = rig, rig.new_queue("full")
        self.exchange = f"{rig.namespace}-refusing"
        self.message = {"exchange": self.exchange, "routing_key": ""}
        rig.amqp.declare(self._queue, "classic", max_length=0, overflow="reject-publish")
        with rig.amqp.channel() as channel:
            channel.exchange_declare(self.exchange, "fanout")
            channel.queue_bind(self._queue, self.exchange)
        rig.cleanup.callback(self._delete_exchange)

    def redeliver(self, daemon: Daemon) -> None:
        """Kills the daemon once it holds the job, and lets the broker take the message."""
        daemon.wait_metric("jobs_unsettled", 1)
        daemon.kill()
        with self._rig.amqp.channel() as channel:
            channel.queue_delete(self._queue)

    def _delete_exchange(self) -> None:
        with self._rig.amqp.channel() as channel:
            channel.exchange_delete(self.exchange)
