"""The time that `expires_at()` gives an entry.

It is kept as a tag that spells the time. So it is stored with the entry, reaches the builds around
it as any tag does, and costs other entries nothing.
"""

import math
from collections.abc import Iterable

_PREFIX = "stampede.expires."


def expiry_tag(moment: float) -> str:
    return f"{_PREFIX}{math.floor(moment * 1000)}"


def expiry_in(tags: Iterable[str]) -> float:
    """The earliest time that these tags spell, or infinity."""
    spelled = (tag.removeprefix(_PREFIX) for tag in tags if tag.startswith(_PREFIX))
    return min((int(milliseconds) / 1000 for milliseconds in spelled), default=math.inf)


def with_expiry(tags: tuple[str, ...], moment: float) -> tuple[str, ...]:
    """The tags, with one for this time, unless they have an earlier one."""
    if expiry_in(tags) <= moment:
        return tags
    return *(tag for tag in tags if not tag.startswith(_PREFIX)), expiry_tag(moment)
