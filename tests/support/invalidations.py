"""Each way to overwrite or remove the key "k", which has the tag "t"."""

from contextlib import suppress


def _incr_version(cache, value):
    cache.add("k", value)
    with suppress(ValueError):
        cache.incr_version("k")


HARD = {
    "delete": lambda cache, value: cache.delete("k"),
    "delete_many": lambda cache, value: cache.delete_many(["other", "k"]),
    "delete_pattern": lambda cache, value: cache.delete_pattern("k*"),
    "clear": lambda cache, value: cache.clear(),
    "set": lambda cache, value: cache.set("k", value),
    "set zero": lambda cache, value: cache.set("k", value, 0),
    "set_many": lambda cache, value: cache.set_many({"k": value, "other": 0}),
    "incr_version": _incr_version,
    "put": lambda cache, value: cache.put("k", value, 60, tags="t"),
    "put zero": lambda cache, value: cache.put("k", value, 0),
    "tag": lambda cache, value: cache.invalidate_tags("t"),
}
SOFT = {
    "mark_stale": lambda cache, value: cache.mark_stale("k"),
    "soft tag": lambda cache, value: cache.invalidate_tags("t", soft=True),
}
