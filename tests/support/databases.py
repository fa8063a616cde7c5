"""Database servers, and processes that use one of them together with a cache."""

import getpass
import shutil
import subprocess
import tempfile
import traceback
from contextlib import contextmanager

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection

from testproject.servers import free_port, wait_until_listening
from tests import settings as test_settings
from tests.support.postgres import INITDB, postgres_server
from tests.support.processes import context

MARIADB = shutil.which("mariadbd") or shutil.which("mariadbd", path="/usr/sbin")
DATABASES = [
    "sqlite",
    pytest.param("postgresql", marks=pytest.mark.slow),
    pytest.param("mariadb", marks=pytest.mark.slow),
]


@contextmanager
def sqlite():
    with tempfile.TemporaryDirectory() as folder:
        options = {"init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF", "timeout": 30}
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db", "OPTIONS": options}


@contextmanager
def postgresql():
    if not INITDB:
        pytest.skip("PostgreSQL is not installed")
    with postgres_server() as port:
        address = {"NAME": "postgres", "USER": "app", "HOST": "127.0.0.1", "PORT": port}
        yield {"ENGINE": "django.db.backends.postgresql", **address}


@contextmanager
def mariadb():
    if not MARIADB:
        pytest.skip("MariaDB is not installed")
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        options = ["--no-defaults", f"--datadir={folder}", f"--user={getpass.getuser()}"]
        options += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
        subprocess.run(["mariadb-install-db", *options], check=True, capture_output=True)
        options += [f"--port={port}", "--bind-address=127.0.0.1", f"--socket={folder}/socket"]
        command = [MARIADB, *options, "--skip-grant-tables"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until_listening(server, port)
                address = {"NAME": "test", "USER": "app", "HOST": "127.0.0.1", "PORT": port}
                yield {"ENGINE": "django.db.backends.mysql", **address}
            finally:
                server.kill()


def sql(text, params=None):
    with connection.cursor() as cursor:
        cursor.execute(text, params)
        return [tuple(row) for row in cursor.fetchall()] if cursor.description else None


def create_tables():
    call_command("migrate", run_syncdb=True, verbosity=0)
    sql("CREATE VIEW library_title AS SELECT id, title FROM library_book")


def vendor_of():
    return connection.vendor


def _serve(pipe, overrides):
    if overrides["DATABASES"]["default"]["ENGINE"].endswith("mysql"):
        import pymysql

        pymysql.install_as_MySQLdb()
    given = {name: value for name, value in vars(test_settings).items() if name.isupper()}
    settings.configure(**given | overrides)
    django.setup()
    while True:
        try:
            function, args = pipe.recv()
            pipe.send((True, function(*args)))
        except EOFError:
            return
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Worker:
    """A process that has settings of its own, and runs the functions that it is given."""

    def __init__(self, database, cache, **overrides):
        self._pipe, theirs = context.Pipe()
        overrides = {"DATABASES": {"default": database}, "CACHES": {"default": cache}, **overrides}
        self._process = context.Process(target=_serve, args=(theirs, overrides))
        self._process.start()
        theirs.close()

    def start(self, function, *args):
        self._pipe.send((function, args))

    def result(self):
        assert self._pipe.poll(90), "the process gave no answer"
        succeeded, value = self._pipe.recv()
        assert succeeded, value
        return value

    def __call__(self, function, *args):
        self.start(function, *args)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.join()
        self._pipe.close()
