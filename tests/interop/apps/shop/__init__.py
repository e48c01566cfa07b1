"""A Django project with two PostgreSQL databases, whose functions are tasks and actors alike."""

import os

os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
