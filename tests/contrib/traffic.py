"""Fills the site with a day of visits: `python -m tests.contrib.traffic`."""

import random
from datetime import UTC, datetime, timedelta

import django
from django.core.cache import cache
from django.core.management import call_command
from django.test import Client
from freezegun import freeze_time

from django_stampede.ops.stats.summary import summarize


def main():
    django.setup()
    from django.contrib.auth.models import Group, User

    call_command("migrate", verbosity=0)
    User.objects.create_superuser("ada", password="secret")
    chance, client, now = random.Random(1), Client(), datetime.now(UTC)
    with freeze_time(now, tick=True) as clock:
        for step in (*range(47, 31, -1), *range(29, -1, -1)):  # with a gap
            clock.move_to(now - timedelta(minutes=30 * step))
            if step % 9 == 0:
                Group.objects.create(name=str(step))
            for _ in range(chance.randint(3, 9)):
                client.get(chance.choice(["/groups/"] * 6 + ["/groups/1/"] * 3 + ["/private/"]))
            client.post("/private/")
            cache.remember("rates", 3600, int)
            summarize(hours=0)  # sends the counts


if __name__ == "__main__":
    main()
