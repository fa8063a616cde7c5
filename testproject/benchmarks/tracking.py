"""What the patches cost a hit, a query, a write and a template."""

from django.conf import settings
from django.core.cache import caches
from django.db import connection, models, transaction
from django.template import Context, Engine
from django.test import override_settings

from django_stampede import hooks
from testproject.benchmarks.measure import Comparison, compare, interleave, timed
from testproject.benchmarks.site import PAIR
from tests.support.tracker import commands_sent


def create_table(number):
    meta = type("Meta", (), {"app_label": "django_stampede"})
    fields = {"__module__": __name__, "Meta": meta, "name": models.CharField(max_length=20)}
    model = type(f"Table{number}", (models.Model,), fields)
    with connection.schema_editor() as editor:
        editor.create_model(model)
    model.objects.create(name="row")
    return model


def hits(tables, alias, title):
    def hit(alias, count):
        cache, key = caches[alias], f"tables{count}"

        def load():
            return sum(table.objects.count() for table in tables[:count]) and b"x" * 100

        return lambda: cache.flexible(key, PAIR, load)

    calls = {
        "untracked": hit(alias, 1),
        "tracked, 1 table": hit(f"{alias}, tracked", 1),
        "tracked, 40 tables": hit(f"{alias}, tracked", 40),
    }
    targets = {name: 1.25 for name in calls if name != "untracked" and alias == "default"}
    comparison = compare(title, calls, targets)
    with commands_sent(caches[f"{alias}, tracked"]) as sent:
        calls["tracked, 40 tables"]()
    comparison.title += f" (round trips: {len(sent)})"
    return comparison


def without_hook(measure):
    hooks.uninstall()
    try:
        return measure()
    finally:
        hooks.install()


def templates():
    """Many small nodes, which is the most that the hook on each can cost."""
    template = Engine().from_string("{% for n in rows %}{% if n %}{{ n }}{% endif %}{% endfor %}")
    render = timed(lambda: template.render(Context({"rows": ["row"] * 50})), calls=5)
    contenders = {"no hook": lambda: without_hook(render), "hook": render}
    return Comparison("A template of 100 nodes", "µs", interleave(contenders, 401), {"hook": 1.02})


def selects(table):
    # Many short rounds, as the difference is smaller than the machine's noise.
    query, cache = timed(lambda: table.objects.get(pk=1), calls=20), caches["default, tracked"]
    contenders = {
        "no hook": lambda: without_hook(query),
        "hook": query,
        "hook, in a build": lambda: cache.refresh("selects", 60, query),
    }
    targets = {"hook": 1.05, "hook, in a build": 1.05}
    return Comparison(
        "SELECT by primary key, SQLite in memory", "µs", interleave(contenders, 401), targets
    )


def transactions(tables):
    def edit():
        with transaction.atomic():
            for table in tables[:5]:
                table.objects.update(name="new")

    with commands_sent(caches["default, tracked"]) as sent:
        edit()
    contenders = {"no hook": lambda: without_hook(timed(edit)), "hook": timed(edit)}
    title = f"A transaction that writes 5 tables (round trips: {len(sent)})"
    return Comparison(title, "µs", interleave(contenders, 11))


def tracking(alias):
    given = settings.CACHES[alias]
    stampede = {**given.get("STAMPEDE", {}), "TRACK": {}}
    tracked = {**given, "KEY_PREFIX": f"tracked-{alias}", "STAMPEDE": stampede}
    return override_settings(CACHES={alias: given, f"{alias}, tracked": tracked})


def run(server):
    tables = [create_table(number) for number in range(40)]
    with tracking("default"):
        yield hits(tables, "default", "Tracked hit, 100 B")
        yield selects(tables[0])
        yield transactions(tables)
        yield templates()
    with tracking("local"):
        yield hits(tables, "local", "Tracked hit with LOCAL, 100 B")
