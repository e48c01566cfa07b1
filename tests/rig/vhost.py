"""A vhost on a broker with the management API, for the tests that set policies, limits or users."""

import base64
import http.client
import json
from pathlib import Path
from urllib.parse import quote

from rig.ports import LOOPBACK, free_port
from rig.servers import RabbitMQ
from rig.waiting import PATIENCE


class ManagedRabbitMQ(RabbitMQ):
    def __init__(self, folder: Path) -> None:
        self.management_port = free_port()
        config = {"management.tcp.ip": LOOPBACK, "management.tcp.port": self.management_port}
        # By default it takes three minutes to try again with a delayed job that had nowhere to go.
        prompt = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 1000}]}]."
        super().__init__(folder, config, advanced=prompt, plugins=["rabbitmq_management"])

    def api(self, method: str, *path: str, body: object = None) -> bytes:
        login = base64.b64encode(b"guest:guest").decode()
        connection = http.client.HTTPConnection(LOOPBACK, self.management_port, timeout=PATIENCE)
        try:
            connection.request(
                method,
                "/api/" + "/".join(quote(part, safe="") for part in path),
                None if body is None else json.dumps(body),
                {"Authorization": f"Basic {login}", "Content-Type": "application/json"},
            )
            response = connection.getresponse()
            answer = response.read()
            assert response.status < http.HTTPStatus.BAD_REQUEST, answer
            return answer
        finally:
            connection.close()


class Vhost:
    def __init__(self, broker: ManagedRabbitMQ, name: str) -> None:
        self.broker, self.name = broker, name
        self.management_url = f"http://{LOOPBACK}:{broker.management_port}"
        broker.api("PUT", "vhosts", name, body={})
        self.url = self.permit("guest")

    def permit(self, user: str, **patterns: str) -> str:
        """Gives a user, whose password is its name, these permissions or all; returns its URL."""
        if user != "guest":
            self.broker.api("PUT", "users", user, body={"password": user, "tags": "management"})
        allowed = {"configure": ".*", "write": ".*", "read": ".*", **patterns}
        self.broker.api("PUT", "permissions", self.name, user, body=allowed)
        return f"amqp://{user}:{user}@{LOOPBACK}:{self.broker.port}/{self.name}"

    def set_policy(self, pattern: str, definition: object, *, operators: bool = False) -> None:
        policy = {"pattern": pattern, "definition": definition, "apply-to": "queues", "priority": 7}
        kind = "operator-policies" if operators else "policies"
        self.broker.api("PUT", kind, self.name, "house-rules", body=policy)

    def limit_queues(self, most: int) -> None:
        self.broker.api("PUT", "vhost-limits", self.name, "max-queues", body={"value": most})

    def queues(self) -> list[str]:
        return [queue["name"] for queue in json.loads(self.broker.api("GET", "queues", self.name))]

    def delete(self) -> None:
        self.broker.api("DELETE", "vhosts", self.name)
