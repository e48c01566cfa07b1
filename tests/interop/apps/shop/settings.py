import os
from urllib.parse import urlsplit


def postgres(variable):
    url = urlsplit(os.environ[variable])
    place = {"NAME": url.path[1:], "USER": url.username, "HOST": url.hostname, "PORT": url.port}
    return {"ENGINE": "django.db.backends.postgresql", **place}


SECRET_KEY = "test"
DATABASES = {
    "default": postgres("APP_OTHER_DATABASE"),
    "cache": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    "bank": postgres("APP_DATABASE"),
}
