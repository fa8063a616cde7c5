"""The Lua scripts, each joined from files in `lua/`."""

import hashlib
from importlib.resources import files


class Script:
    """The named files as one script. Helpers come first, and the last file is the body.

    `writes`: it changes values or tags, so this process must drop its LOCAL copies of the keys.
    `resend`: running it twice does no harm, so it may be sent again if the connection breaks.
    """

    def __init__(self, *names: str, writes: bool = True, resend: bool = True) -> None:
        folder = files("django_stampede.stores.redis") / "lua"
        self.source = "".join((folder / f"{name}.lua").read_text("utf-8") for name in names)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        self.writes = writes
        self.resend = resend


# Values, tags and locks
STATUS = Script("prelude", "status", writes=False)
WRITE = Script("prelude", "write")
# For add(). If it were sent again after it got through, it would find its own value, and report
# that someone else's was there.
WRITE_ONCE = Script("prelude", "write", resend=False)
REVOKE = Script("prelude", "revoke", writes=False)
WAKE = Script("prelude", "wake", writes=False)
PROBE = Script("probe", writes=False)
FINGERPRINTS = Script("prelude", "fingerprints", writes=False)
MARK = Script("mark", writes=False)
INCREMENT = Script("increment", resend=False)
TAGS = Script("tags")
NOTICE = Script("notice", writes=False)
LOCK = Script("lock", writes=False)
# Leases and permits
CLAIM = Script("prelude", "clock", "handoff", "claim", writes=False)
RENEW = Script("prelude", "clock", "handoff", "renew", writes=False)
COMMIT = Script("prelude", "clock", "handoff", "commit")
RELEASE = Script("prelude", "clock", "handoff", "release", writes=False)
BUILT = Script("prelude", "clock", "handoff", "built")
OVERLAP = Script("prelude", "clock", "handoff", "overlap", writes=False)
CENSUS = Script("clock", "census", writes=False)
PERMITS = Script("clock", "permits", writes=False)
# It may change the ledger's clock, but a LOCAL copy of that need not be dropped: the script's reply
# already tells this process all that the new clock would.
LEDGER = Script("clock", "ledger", writes=False)
OUTDATE = Script("clock", "outdate")
ADD_COUNTS = Script("counts", writes=False, resend=False)
READ_COUNTS = Script("read_counts", writes=False)
