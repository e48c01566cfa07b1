"""The producer's side of the Celery apps, which knows tasks only by name."""

from typing import Any

from celery import Celery

from rig import Rig


def client(rig: Rig, **settings: Any) -> Any:
    app = Celery(broker=rig.amqp.url, backend=settings.pop("result_backend", rig.redis_url))
    app.conf.update(
        task_default_queue=rig.queue,
        result_backend_transport_options={"global_keyprefix": f"{{{rig.namespace}}}:"},
        **settings,
    )
    rig.cleanup.callback(app.close)
    return app
