import hashlib
from importlib.resources import files


class Script:
    def __init__(self, *names: str, writes: bool = True, resend: bool = True) -> None:
        folder = files("django_stampede.stores.redis") / "lua"
        self.source = "".join((folder / f"{name}.lua").read_text("utf-8") for name in names)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
        self.writes = writes  # to values or tags, of which the process may have copies
        self.resend = resend


STATUS = Script("prelude", "status", writes=False)
WRITE = Script("prelude", "write")
# Sent again after it got through, an add() would report its own value as someone else's.
WRITE_ONCE = Script("prelude", "write", resend=False)
REVOKE = Script("prelude", "revoke", writes=False)
WAKE = Script("prelude", "wake", writes=False)
PROBE = Script("probe", writes=False)
MARK = Script("mark", writes=False)
INCREMENT = Script("increment", resend=False)
TAGS = Script("tags")
LOCK = Script("lock", writes=False)
CLAIM = Script("prelude", "clock", "handoff", "claim", writes=False)
RENEW = Script("prelude", "clock", "handoff", "renew", writes=False)
COMMIT = Script("prelude", "clock", "handoff", "commit")
RELEASE = Script("prelude", "clock", "handoff", "release", writes=False)
PERMITS = Script("clock", "permits", writes=False)
NOTICE = Script("notice", writes=False)
# A local copy of the clock need not be dropped: the reply says more than the clock does.
LEDGER = Script("clock", "ledger", writes=False)
ADD_COUNTS = Script("counts", writes=False, resend=False)
READ_COUNTS = Script("read_counts", writes=False)
