import json
from pathlib import Path

from tests.support.callers import never
from tests.support.tracking import rename

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-2-tracked.json"


def test_what_was_stored_still_opens_and_still_follows_its_tables(configure, ann, server):
    cache, stored = configure(params={"KEY_PREFIX": "v2t"}), json.loads(FIXTURE.read_text())
    for key, raw in stored["strings"].items():
        server.set(key, bytes.fromhex(raw))
    for key, members in stored["sorted sets"].items():
        server.delete(key)
        server.zadd(key, members)
    assert cache.remember("integer", None, never) == 1
    assert cache.flexible("tagged", (None, None), never, tags="ü") == ["Ann", "Rain"]
    assert cache.inspect("tagged").tables == ("library_author", "library_book")
    rename()
    assert cache.get_many(["integer", "tagged"]) == {}


def test_only_an_entry_that_read_a_table_has_a_later_version(cache, ann, server):
    cache.remember("tracked", 60, ann.book_set.count)
    cache.remember("plain", 60, lambda: 1)
    assert server.get(cache.make_key("tracked"))[-9] == 3  # a miss to earlier workers
    assert server.get(cache.make_key("plain")) == b"1"
