"""A new project outside the checkout, made by following the README."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from testproject.lab.burst import request
from testproject.servers import ROOT, free_port, wait_until_listening
from tests.support.examples import blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
README = blocks(ROOT / "README.md")


def write_readme_files(project, redis_url):
    for _, source in README:
        if named := re.match(r"\{?# (\S+\.(?:py|html))", source):
            file = project / named[1]
            file.parent.mkdir(exist_ok=True)
            with file.open("a") as out:
                out.write(re.sub(r"redis://[^\"]+", redis_url, source))


def readme_commands(host):
    """The arguments of each `python manage.py` line, by its command's name."""
    lines = [line for kind, source in README if kind == "sh" for line in source.splitlines()]
    words = [shlex.split(line.replace("localhost:8000", host), comments=True) for line in lines]
    return {line[2]: line[1:] for line in words if line[:2] == ["python", "manage.py"]}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readme_from_start_to_end(origin, tmp_path, start_server):
    project, python = tmp_path / "project", tmp_path / "venv/bin/python"
    project.mkdir()
    inherited = ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if name not in inherited}

    def run(*args, python=python):
        done = subprocess.run([python, *args], cwd=project, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    run("-m", "venv", tmp_path / "venv", python=sys.executable)
    if origin == "wheel":
        run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        run("-m", "pip", "install", f"{next(tmp_path.glob('*.whl'))}[hiredis]")
    else:
        run("-m", "pip", "install", f"git+{ROOT.as_uri()}")
    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "club")
    redis, port = start_server(), free_port()
    write_readme_files(project, redis.url)
    commands = readme_commands(host := f"127.0.0.1:{port}")

    def visit(members, status):
        answer = request(port, "/")
        assert f"Members: {members}" in answer.text
        assert answer.headers["Cache-Status"].startswith(f"stampede; {status}")

    run("manage.py", "migrate")
    serve = [python, "manage.py", "runserver", "--noreload", host]
    with subprocess.Popen(serve, cwd=project, env=env) as server:
        try:
            assert wait_until_listening(server, port)
            visit(0, "fwd=uri-miss; stored")
            visit(0, "hit")
            run("manage.py", "createsuperuser", "--noinput", "--username=admin", "--email=a@b.test")
            visit(1, "fwd=uri-miss; stored")
            run(*commands.pop("purge_cache"))
            assert "Warmed 1, skipped 0, failed 0" in run(*commands.pop("warm_cache"))
            visit(1, "hit")
            assert "learned" in run(*commands.pop("explain_cache"))
            verified = run(*commands.pop("verify_cache"))
            assert re.search(r"admin +1 +1 ", verified) and "No page differs" in verified
            assert commands == {}
        finally:
            server.kill()
    run("-c", "from django_stampede import proxies; open(proxies.__path__[0] + '/varnish.vcl')")
    assert "Ran 1 test" in run("manage.py", "test")
    count = "from club.views import count_members; print('Counted', count_members())"
    assert "Counted 1" in run("manage.py", "shell", "--command", count)
