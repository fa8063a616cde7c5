"""Finding the files that make a site's pages, and the packages that are installed.

Every process of one deploy must find the same ones. So the search starts from the settings, and
never from `sys.modules`, the working directory or a path's spelling.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import django
from django.apps import apps
from django.conf import settings
from django.template import engines

_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_NEVER_SEARCHED = _PACKAGE_FOLDERS | {"__pycache__", "node_modules"}
_ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
_INSTALLERS = ("pip-", "setuptools-", "wheel-")
_MARKUP = (".html", ".htm", ".xml", ".svg", ".jinja", ".jinja2", ".j2")
_NEVER_TEMPLATES = (".pyc", ".log", ".sqlite3", ".db", "~")
# The search for Python gives up after this many nested folders without any, such as data/2024/.
_FOLDERS_WITHOUT_PYTHON = 2


class Source(NamedTuple):
    """A file, with a name that is the same on every host."""

    name: str
    path: str


class Package(NamedTuple):
    """An installed distribution."""

    version: str  # with its name
    path: str  # of its metadata
    editable_from: str | None


def installed_packages() -> list[Package]:
    # Not all of `sys.path`: it differs between commands, and grows when setuptools is imported.
    folders = [path for path in sys.path if Path(path).name in _PACKAGE_FOLDERS]
    folders.append(str(Path(django.__file__).parent.parent))
    found = []
    for folder in {os.path.realpath(folder) for folder in folders}:
        for entry in _entries(folder):
            name = entry.name.lower()
            if name.endswith((".dist-info", ".egg-info")) and not name.startswith(_INSTALLERS):
                found.append(_package(name, entry.path))
    return sorted(found, key=lambda package: package.version)


def _package(name: str, path: str) -> Package:
    try:
        origin = json.loads(Path(path, "direct_url.json").read_bytes())
        if origin.get("dir_info", {}).get("editable"):
            return Package(name, path, url2pathname(urlsplit(origin["url"]).path))
        record = Path(path, "RECORD").read_text(errors="replace").splitlines()
    except (OSError, ValueError):
        return Package(name, path, None)
    # It came from a repository or a folder, so it can change under one version. RECORD has its
    # files' hashes. Those of scripts, bytecode and metadata depend on where it was installed.
    local = ("../", ".pyc,", ".dist-info/")
    hashes = sorted(line for line in record if not any(part in line for part in local))
    return Package("\n".join([name, *hashes]), path, None)


class Project:
    """The site's own files: those that no package's version stands for."""

    def __init__(self, packages: Iterable[Package]) -> None:
        uploads = (settings.MEDIA_ROOT, settings.STATIC_ROOT)
        self._skipped = {os.path.realpath(folder) for folder in uploads if folder}

        # The settings and the URLconf are the project's, even if it is installed as a wheel.
        modules = (settings.SETTINGS_MODULE, getattr(settings, "ROOT_URLCONF", None))
        self._own = [path for module in modules for path in _top_level_paths(module)]
        self._apps = [app for app in apps.get_app_configs() if self._is_own(app.path)]

        others = [*(app.name for app in self._apps), *(settings.MIDDLEWARE or ())]
        tops = self._own + [path for module in others for path in _top_level_paths(module)]
        # What lies beside a top-level package can be imported too.
        roots = [os.path.dirname(path) for path in tops if not is_installed(path)]
        roots += self._own + [app.path for app in self._apps]
        roots += [package.editable_from for package in packages if package.editable_from]
        self.roots = list(dict.fromkeys(roots))

    def _is_own(self, path: str) -> bool:
        return not is_installed(path) or any(Path(path).is_relative_to(own) for own in self._own)

    def sources(self) -> Iterator[Source]:
        seen: set[str] = set()
        for root in self.roots:
            yield from self._python(root, "python", seen)
        for folder in self.template_folders():
            # Some sites name their whole project as a template folder, logs and all.
            holds_project = any(Path(root).resolve().is_relative_to(folder) for root in self.roots)
            for source in self._files(folder, "templates", set()):
                if source.name.endswith(_MARKUP) or not (
                    holds_project or source.name.endswith(_NEVER_TEMPLATES)
                ):
                    yield source
        locales = [*settings.LOCALE_PATHS, *(Path(app.path, "locale") for app in self._apps)]
        for folder in {os.path.realpath(folder) for folder in locales}:
            files = self._files(folder, "locale", set())
            yield from (source for source in files if source.name.endswith(".mo"))
        yield from (Source("bundles", str(path)) for path in _bundler_manifests())

    def template_folders(self) -> set[str]:
        folders = [Path(app.path, "templates") for app in self._apps]
        for backend in engines.all():
            folders += map(Path, backend.template_dirs)
            for loader in getattr(getattr(backend, "engine", None), "template_loaders", ()):
                if hasattr(loader, "get_dirs"):
                    folders += map(Path, loader.get_dirs())
        return {os.path.realpath(folder) for folder in folders if self._is_own(str(folder))}

    def _python(self, folder: str, name: str, seen: set[str], empty: int = 0) -> Iterator[Source]:
        entries = self._list(folder, seen)
        modules = [entry for entry in entries if entry.name.endswith(".py") and entry.is_file()]
        yield from (Source(f"{name}/{entry.name}", entry.path) for entry in modules)
        empty = 0 if modules else empty + 1
        if empty <= _FOLDERS_WITHOUT_PYTHON:
            for entry in entries:
                if entry.name.isidentifier() and entry.is_dir():
                    yield from self._python(entry.path, f"{name}/{entry.name}", seen, empty)

    def _files(self, folder: str, name: str, seen: set[str]) -> Iterator[Source]:
        for entry in self._list(folder, seen):
            if entry.is_dir():
                yield from self._files(entry.path, f"{name}/{entry.name}", seen)
            elif entry.is_file():
                yield Source(f"{name}/{entry.name}", entry.path)

    def _list(self, folder: str, seen: set[str]) -> list[os.DirEntry[str]]:
        """What is worth a look in a folder. Nothing the second time, as links can form a loop."""
        real = os.path.realpath(folder)
        is_skipped = real in self._skipped and folder not in self.roots
        if is_skipped or real in seen:
            return []
        seen.add(real)
        entries = _entries(folder)
        is_environment = any(entry.name in _ENVIRONMENT_MARKS for entry in entries)
        if is_environment and folder not in self.roots:
            return []
        return [e for e in entries if e.name not in _NEVER_SEARCHED and not e.name.startswith(".")]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def is_installed(path: str) -> bool:
    is_django = Path(path).is_relative_to(Path(django.__file__).parent)
    return is_django or not _PACKAGE_FOLDERS.isdisjoint(Path(path).parts)


def _top_level_paths(module: object) -> list[str]:
    """Where the first part of a dotted name lies. Nothing is imported."""
    if not (module and isinstance(module, str)):
        return []
    name = module.partition(".")[0]
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations:
            return [os.path.abspath(path) for path in spec.submodule_search_locations]
        if spec and spec.origin and spec.has_location:
            return [os.path.abspath(spec.origin)]
    script = getattr(sys.modules.get(name), "__file__", None)  # `__main__` has no spec
    return [os.path.abspath(script)] if script else []


def _bundler_manifests() -> Iterator[Path]:
    """django-webpack-loader and django-vite keep their hashed names in files of their own."""
    for config in getattr(settings, "WEBPACK_LOADER", {}).values():
        yield Path(config.get("STATS_FILE", "webpack-stats.json"))
    for config in getattr(settings, "DJANGO_VITE", {}).values():
        prefix = config.get("static_url_prefix", "")
        usual = Path(settings.STATIC_ROOT or "", prefix, "manifest.json")
        yield Path(config.get("manifest_path") or usual)
