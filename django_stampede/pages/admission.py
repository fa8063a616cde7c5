"""Which query strings and header variants get a stored page.

Anyone can make up any number of them, and each would cost a whole page of Redis' memory. So a view
has an allowance for those that are stored at first sight, which hits earn back. Without allowance,
a variant is stored only when it is asked for again. One path's variants are bounded as well.

The counts are kept in the cache, so that they hold for all processes together. Only the holder of a
new page's lease comes here, once its render has shown that the page can be shared.
"""

import zlib
from typing import Literal

from django_stampede.conf.pages import site_settings
from django_stampede.core.handle import Handle
from django_stampede.keying import digest
from django_stampede.pages.variants import VariantKey
from django_stampede.pages.visit import Visit
from django_stampede.runtime.primitives import BoundedDict

ALLOWANCE = 32
EARNED_BY_A_HIT = 2
# For this long the allowance stays spent, and a first request is remembered.
REMEMBER_FOR = 600.0
# First requests are noted in this many small keys. One that is overwritten only costs a render.
SLOTS = 16_384
LONGEST_COUNT = 86_400.0
KEY_PREFIX = "stampede.admission."
Objection = Literal["first-request", "variants"]

# The variants that this process has served a hit of, and by view, how many of them are not counted.
_was_hit: BoundedDict[bool] = BoundedDict()
_uncounted_hits: BoundedDict[int] = BoundedDict()


def is_variant(visit: Visit, variant: VariantKey) -> bool:
    """False for the one page that a path has with no query."""
    return bool(visit.address.query) or variant.key != visit.page_key


def note_hit_on_variant(visit: Visit, variant: VariantKey) -> None:
    if not _was_hit.get(variant.key):
        _was_hit.put(variant.key, True)
        view = visit.view_name
        _uncounted_hits.put(view, _uncounted_hits.get(view, 0) + 1)


async def objection_to(visit: Visit, variant: VariantKey) -> Objection | None:
    """Why a new variant's page is not to be stored, if it is not."""
    handle = visit.handle
    try:
        handle.store.check([variant.key])
        is_wanted = await _has_allowance(visit) or await _is_asked_again(handle, variant.key)
        if not is_wanted:
            return "first-request"
        return None if await _path_has_room(visit) else "variants"
    except Exception as error:
        if not handle.store.is_unavailable(error):
            raise
        return None  # it can only go to this process's memory, which is bounded


async def _has_allowance(visit: Visit) -> bool:
    view = visit.view_name
    earned = EARNED_BY_A_HIT * _uncounted_hits.get(view, 0)
    _uncounted_hits.discard(view)
    key = await _key(visit.handle, f"view.{digest(view)}")
    spent = await _count(visit.handle, key, 1 - earned, REMEMBER_FOR)
    if spent < 1:  # allowance cannot be saved up
        await visit.handle.store.increment(key, 1 - spent, create=False)
    return spent <= ALLOWANCE


async def _is_asked_again(handle: Handle, key: str) -> bool:
    """Whether somebody waits for this render, or has asked before. If not, it is remembered."""
    name = zlib.crc32(key.encode())
    slot = await _key(handle, f"seen.{name % SLOTS}")
    handle.store.check([slot])
    if await handle.store.get(slot, "primary") == b"%d" % name:
        return True
    await handle.store.write({slot: b"%d" % name}, REMEMBER_FOR)
    status = await handle.store.status(key, waiting=False)
    return status.is_awaited or handle.runtime.flights.is_followed(key)


async def _path_has_room(visit: Visit) -> bool:
    address = visit.address
    key = await _key(visit.handle, f"path.{digest(repr((address.host, address.path)))}")
    lifetime = min(visit.options.lifetime_of(None).total, LONGEST_COUNT)
    return await _count(visit.handle, key, 1, lifetime) <= site_settings().max_variants


async def _key(handle: Handle, name: str) -> str:
    return await handle.key(KEY_PREFIX + name + site_settings().key_suffix)


async def _count(handle: Handle, key: str, amount: int, ttl: float) -> int:
    """Add to a counter, which starts at 1 and ends after `ttl`."""
    handle.store.check([key])
    total = await handle.store.increment(key, amount, create=False)
    if total is None and not await handle.store.write({key: b"1"}, ttl, "absent"):
        total = await handle.store.increment(key, amount, create=False)
    return 1 if total is None else total
