"""A replica that serves the console, and calls to its API."""

import http.client
import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlencode

from rig.daemon import Config
from rig.rig import Rig


class Console:
    def __init__(self, rig: Rig, sections: Config | None = None, **settings: str) -> None:
        console = {"listen": "127.0.0.1:0", **settings}
        self.daemon = rig.start(rig.config(console=console, **(sections or {})))
        self.address: str = self.daemon.wait_log("serving the console")["address"]
        self.url = f"http://{self.address}/"

    def call(
        self, route: str, request: object = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Any]:
        """A GET, or with `request` a POST. Returns the status and the answer."""
        with closing(http.client.HTTPConnection(self.address, timeout=180)) as connection:
            method, body = ("GET", None) if request is None else ("POST", json.dumps(request))
            headers = {"Content-Type": "application/json", **(headers or {})}
            connection.request(method, f"/api/{route}", body, headers)
            response = connection.getresponse()
            return response.status, json.load(response)

    def get(self, route: str, **query: object) -> Any:
        status, answer = self.call(f"{route}?{urlencode(query)}")
        assert status == http.HTTPStatus.OK, answer
        return answer

    def post(self, route: str, **request: object) -> Any:
        status, answer = self.call(route, request)
        assert status == http.HTTPStatus.OK, answer
        return answer
