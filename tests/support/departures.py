"""What the tests know of pages whose responses have not left yet."""

from django_stampede.pages import pending


def waiting_for_departures():
    return sum(len(each._left._wakers) for each in list(pending._pending.values()))


def as_another_process(monkeypatch, patience):
    """Forget whose the pending pages are. Gives a list that grows with each look at one."""
    looks, lookup = [], pending.lookup
    monkeypatch.setattr(pending, "_pending", {})
    monkeypatch.setattr(pending, "LONGEST_PENDING", patience)
    monkeypatch.setattr(pending, "lookup", lambda *args: looks.append(1) or lookup(*args))
    return looks
