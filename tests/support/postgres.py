"""A private PostgreSQL server, and a program that refreshes keys from it."""

import glob
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from testproject.servers import free_port

INITDB = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)


@contextmanager
def postgres_server(*settings, primary_port=None):
    user = "postgres" if os.geteuid() == 0 else None  # it will not run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        port, control = free_port(), [os.path.join(os.path.dirname(INITDB), "pg_ctl"), "-D", folder]

        def run(*command):
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        if primary_port:
            backup = os.path.join(os.path.dirname(os.path.realpath(INITDB)), "pg_basebackup")
            source = "-h", "127.0.0.1", "-p", str(primary_port), "-U", "app"
            run(backup, "-D", folder, *source, "-R", "--checkpoint=fast", "--no-sync")
        else:
            run(INITDB, "-D", folder, "-U", "app", "--auth=trust", "--no-sync")
        options = " -c ".join([f"-p {port} -h 127.0.0.1 -k {folder}", *settings])
        run(*control, "-o", options, "--wait", "start")
        try:
            yield port
        finally:
            run(*control, "-m", "immediate", "stop")


def standby_of(port):
    return postgres_server(primary_port=port)


def refresh_200_keys(port, cache_config, pooled):
    import django
    import psycopg
    from asgiref.sync import async_to_sync, sync_to_async
    from django.conf import settings
    from django.db import connection

    from django_stampede import get_cache
    from tests.support.callers import eventually
    from tests.support.internals import wait_for_refreshes

    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "app",
        "HOST": "127.0.0.1",
        "PORT": port,
    }
    database |= (
        {"OPTIONS": {"pool": {"min_size": 0, "max_size": 4}}} if pooled else {"CONN_MAX_AGE": 600}
    )
    settings.configure(DATABASES={"default": database}, CACHES={"default": cache_config})
    django.setup()
    cache, keys = get_cache(), [f"k{n}" for n in range(200)]
    watcher = psycopg.connect(
        f"host=127.0.0.1 port={port} user=app dbname=postgres", autocommit=True
    )
    others = "select count(*) - 1 from pg_stat_activity where backend_type = 'client backend'"

    def query():
        with connection.cursor() as cursor:
            cursor.execute(others)
            return cursor.fetchone()[0]

    cache.set_many(dict.fromkeys(keys, "old"))
    for key in keys[:150]:
        cache.flexible(key, (60, 600), query)
    for key in keys[150:]:
        async_to_sync(cache.aflexible)(key, (60, 600), sync_to_async(query))
    wait_for_refreshes(cache)
    assert max(cache.get_many(keys).values()) <= 12  # four, and those that are still closing
    if pooled:
        eventually(lambda: (s := connection.pool.get_stats())["pool_available"] == s["pool_size"])
        connection.close_pool()
    eventually(lambda: watcher.execute(others).fetchone() == (0,))


if __name__ == "__main__":
    refresh_200_keys(*json.loads(sys.argv[1]))
