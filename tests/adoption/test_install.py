"""A new project outside the checkout, made by following the README."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from testproject.lab.burst import request
from testproject.servers import ROOT, free_port, wait_until_listening
from tests.adoption.examples import blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
README = blocks(ROOT / "README.md")


def write_readme_files(project, redis_url):
    for _, source in README:
        if named := re.match(r"\{?# (\S+\.(?:py|html))", source):
            file = project / named[1]
            file.parent.mkdir(exist_ok=True)
            with file.open("a") as out:
                out.write(re.sub(r"redis://[^\"]+", redis_url, source))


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
    lines = README[-1][1].replace("localhost:8000", f"127.0.0.1:{port}").splitlines()
    migrate, warm, test = (shlex.split(line)[1:] for line in lines)

    run(*migrate)
    assert "Warmed 2, skipped 0, failed 0" in run(*warm)
    serve = [python, "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with subprocess.Popen(serve, cwd=project, env=env) as server:
        try:
            assert wait_until_listening(server, port)
            answer = request(port, "/")
        finally:
            server.kill()
    assert answer.text.strip() == "Members: 0"
    assert answer.headers["Cache-Status"].startswith("stampede; hit")
    redis.kill()
    assert "Ran 1 test" in run(*test)
