"""The default release, on small projects that each run in a process of their own."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from django.core.management import call_command

from django_stampede.conf import release
from django_stampede.conf.pages import site_settings
from testproject.servers import ROOT

SETTINGS = """
from pathlib import Path
BASE = Path(__file__).parent.parent
SECRET_KEY = "x"
ROOT_URLCONF = "config.urls"
INSTALLED_APPS = ["django_stampede", "shop"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True,
              "DIRS": [BASE / "templates", BASE]}]
LOCALE_PATHS = [BASE / "locale"]
STATIC_URL, STATIC_ROOT, MEDIA_ROOT = "/static/", BASE / "public", BASE / "media"
STORAGES = {"staticfiles": {
    "BACKEND": "django.contrib.staticfiles.storage.ManifestStaticFilesStorage"}}
WEBPACK_LOADER = {"DEFAULT": {"STATS_FILE": BASE / "stats.json"}}
"""
PACKAGES = "env/lib/site-packages"
MAKES_PAGES = {
    "config/urls.py": "",
    "shop/__init__.py": "",
    "shop/templates/shop/list.txt": "",
    "shop/locale/de/LC_MESSAGES/django.mo": "",
    "lib/pricing/never_imported.py": "",
    "templates/base.html": "",
    "locale/de/LC_MESSAGES/django.mo": "",
    "stats.json": "",
    "../editable/src/widgets/__init__.py": "",
    f"{PACKAGES}/fork-1.0.dist-info/RECORD": "fork.py,sha256=a,1\n",
}
MAKES_NO_PAGES = [
    "db.sqlite3",
    "logs/site.log",
    "media/upload.py",
    "public/app.html",
    "shop/__pycache__/views.pyc",
    "node_modules/gyp/main.py",
    "env/bin/activate_this.py",
    ".git/hooks/hook.py",
    "templates/.base.html.swp",
]
START = """
import os, pathlib, sys, django
django.setup()
from django_stampede.conf import release
def anew():
    "As a process that starts now would find it."
    release._loaded_at = float("inf")
    release.forget_release()
    return release.default_release()
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def make_project(folder):
    project = folder / "site"
    editable = {"url": (folder / "editable").as_uri(), "dir_info": {"editable": True}}
    files = MAKES_PAGES | {
        "config/settings.py": SETTINGS,
        "env/pyvenv.cfg": "",
        "public/staticfiles.json": '{"version": "1.1", "paths": {"a.css": "a.1.css"}}',
        f"{PACKAGES}/tool-1.0.dist-info/METADATA": "",
        f"{PACKAGES}/fork-1.0.dist-info/direct_url.json": '{"url": "git+file:///fork"}',
        f"{PACKAGES}/widgets-1.0.dist-info/direct_url.json": json.dumps(editable),
    }
    project.mkdir(parents=True)
    for name, text in files.items():
        write(project / name, text)
    return project


def run(project, code):
    path = os.pathsep.join(map(str, [project, project / PACKAGES, ROOT]))
    env = os.environ | {"PYTHONPATH": path, "DJANGO_SETTINGS_MODULE": "config.settings"}
    command = [sys.executable, "-c", START + code]
    return subprocess.check_output(command, cwd=project, env=env, text=True).split()


def test_hosts_with_the_same_code_agree_whatever_else_they_hold(tmp_path):
    one = make_project(tmp_path / "one")
    other = make_project(tmp_path / "deeper" / "other")
    for name in MAKES_NO_PAGES:
        write(other / name, "junk")
    (other / "shop" / "loop").symlink_to(other)
    os.utime(other / "config" / "urls.py", (0, 0))
    show = "print(release.default_release())"
    elsewhere = "import lib.pricing.never_imported; os.chdir('logs'); sys.path.pop(0); "
    assert run(one, show) == run(other, elsewhere + show)


def test_each_thing_that_makes_pages_changes_it(tmp_path):
    code = f"""
from django.contrib.staticfiles.storage import staticfiles_storage
print(anew())
for name in {list(MAKES_PAGES)}:
    pathlib.Path(name).write_text("edited")
    print(anew())
os.rename("{PACKAGES}/tool-1.0.dist-info", "{PACKAGES}/tool-1.1.dist-info")
print(anew())
staticfiles_storage.hashed_files["a.css"] = "a.2.css"
print(anew())
"""
    assert len(set(run(make_project(tmp_path), code))) == len(MAKES_PAGES) + 3


@pytest.mark.parametrize(
    "deploy",
    [
        "pathlib.Path('shop/__init__.py').write_text('new = 1'); os.utime('shop/__init__.py', (0, 0))",  # noqa: E501
        "os.remove('../current'); os.symlink('next', '../current')",
    ],
    ids=["in place", "by a link"],
)
def test_a_worker_that_was_overtaken_by_a_deploy_does_not_take_its_release(tmp_path, deploy, capfd):
    project = make_project(tmp_path)
    shutil.copytree(project, tmp_path / "next")
    write(tmp_path / "next" / "shop" / "__init__.py", "new = 1")
    (tmp_path / "current").symlink_to(project)
    code = f"{deploy}; print(release.default_release(), anew())"
    old_worker, new_worker = run(tmp_path / "current", code)
    assert old_worker.startswith(f"{new_worker}-changed-")
    assert "changed after this process had started" in capfd.readouterr().err


def test_under_runserver_an_edited_template_starts_a_new_release(tmp_path):
    code = """
from django.utils import autoreload
from django_stampede.conf.pages import site_settings
reloader = autoreload.StatReloader()
autoreload.autoreload_started.send(sender=reloader)
print(site_settings().key_suffix)
template = pathlib.Path("templates/base.html").absolute()
template.write_text("edited")
reloader.notify_file_changed(template)
print(site_settings().key_suffix)
"""
    assert len(set(run(make_project(tmp_path), code))) == 2


def test_a_new_release_starts_only_once_the_old_template_is_dropped(tmp_path):
    code = """
from django.template.loader import render_to_string
from django.utils import autoreload
from django_stampede import apps
reloader = autoreload.StatReloader()
autoreload.autoreload_started.send(sender=reloader)
render_to_string("base.html")
apps.forget_release = lambda: print(render_to_string("base.html"))
template = pathlib.Path("templates/base.html").absolute()
template.write_text("edited")
reloader.notify_file_changed(template)
"""
    assert run(make_project(tmp_path), code) == ["edited"]


def test_a_cold_burst_computes_it_once_and_other_settings_do_not_again(monkeypatch, settings):
    runs = []
    gate = threading.Barrier(9)

    def compute():
        runs.append(1)
        threading.Event().wait(0.05)
        return "abc"

    monkeypatch.setattr(release, "_known", None)
    monkeypatch.setattr(release, "_compute", compute)
    ask = lambda: (gate.wait(5), release.default_release())  # noqa: E731
    threads = [threading.Thread(target=ask) for _ in range(8)]
    for thread in threads:
        thread.start()
    ask()
    for thread in threads:
        thread.join(5)
    settings.STAMPEDE_PAGES = {"TTL": (1, 2)}
    assert (site_settings().release_name, runs) == ("abc", [1])


def test_a_process_that_cannot_tell_shares_with_no_other(monkeypatch, caplog):
    monkeypatch.setattr(release, "_compute", lambda: 1 / 0)
    assert release._compute_or_invent() != release._compute_or_invent()
    assert "RELEASE" in caplog.text


def test_an_explicit_release_replaces_it_and_an_empty_one_adds_nothing(settings):
    suffixes = {}
    for given in (None, "", "v1", release.default_release()):
        settings.STAMPEDE_PAGES = {"RELEASE": given}
        suffixes[given] = site_settings().key_suffix
    assert suffixes[""] == ""
    assert suffixes["v1"] != suffixes[None] == suffixes[release.default_release()] != ""


@pytest.mark.parametrize("command", ["cache_stats", "warm_cache"])
def test_the_commands_print_it(configure, command, capsys):
    configure(STATS=True)
    call_command(command)
    assert f"Release: {release.default_release()}" in capsys.readouterr().out
    call_command(command, "--json")
    assert json.loads(capsys.readouterr().out)["release"] == release.default_release()
