"""Every patch that this package makes, and every private name of a dependency that it uses.

Nothing here imports the rest of the package, and nothing here decides anything. A patch only
announces an event (`events.py`), and the layers above listen.

- `handler.py`, `database.py` and `csrf.py` have the patches that `install()` makes for good.
- `queries.py` has those that see the ORM's queries, and `fields.py` sees reads of a few fields.
- `locale.py` has more of those, which see the active language and time zone being used.
  `rows.py` has the one that sees instances being loaded.
- `templates.py` has those that see a template's nodes being rendered.
- `drivers.py`, `sites.py` and `search.py` have those for a driver or an app that a site uses.
- `tracing.py` has those that are in place only while a page is being explained.
- `objects.py`, `instances.py`, `request.py` and `context.py` change single objects, while a build
  watches them.
- `variables.py` finds the site's thread-locals and context variables, and `variable_reads.py`
  sees their reads.
- `undoing.py` puts the session and the messages back when a hit is given up.
- `private.py` has the private names, and `stack.py` reads the call stack.

docs/architecture.md lists the patches, with the reason for each.
"""

from django_stampede.hooks import (
    csrf,
    database,
    drivers,
    fields,
    handler,
    locale,
    queries,
    rows,
    search,
    sites,
    templates,
)
from django_stampede.hooks.patching import PatchSet

_patches = PatchSet(
    *handler.PATCHES,
    *database.PATCHES,
    *queries.PATCHES,
    *csrf.PATCHES,
    *locale.PATCHES,
    *rows.PATCHES,
    *templates.PATCHES,
)


def install() -> None:
    """Patch Django. It is cheap to call again."""
    if not _patches.is_applied:
        _patches.apply()
        drivers.install()
        sites.install()
        search.install()


def uninstall() -> None:
    """Undo `install()`."""
    _patches.remove()
    drivers.uninstall()
    sites.uninstall()
    search.uninstall()
    fields.uninstall()
