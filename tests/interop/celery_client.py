"""The producer's side of the Celery apps, which knows tasks only by name."""

import json
from typing import Any

from celery import Celery

from rig import Rig

CELERY_ALONE = ("--without-gossip", "--without-mingle", "--without-heartbeat")


def client(rig: Rig, **settings: Any) -> Any:
    app = Celery(broker=rig.amqp.url, backend=settings.pop("result_backend", rig.redis_url))
    app.conf.update(
        task_default_queue=rig.queue,
        result_backend_transport_options={"global_keyprefix": f"{{{rig.namespace}}}:"},
        **settings,
    )
    rig.cleanup.callback(app.close)
    return app


def client_with_settings(project: Any, **settings: Any) -> Any:
    """Gives the project's app these settings, and returns a client that has them too."""
    project.env["APP_SETTINGS"] = json.dumps(settings)
    return client(project.rig, **settings)


def controlling_client(project: Any, **settings: Any) -> Any:
    """Turns remote control on, with exchanges that no other test hears."""
    name = project.rig.namespace
    exchanges = {"control_exchange": name, "event_exchange": f"{name}-events"}
    return client_with_settings(project, worker_enable_remote_control=True, **exchanges, **settings)
