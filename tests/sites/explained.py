"""Finds the edits in a report of explain_cache."""


def places(report, mend):
    """Those for which that edit is advised."""
    every = (place for cause in report["causes"] for place in cause["places"])
    return [place for place in every if mend in place["mend"]]


def lines_to_wrap(report):
    """By template."""
    found = {}
    for place in places(report, "Put {% nocache %} around"):
        name, _, line = place["at"].rpartition(":")
        found.setdefault(name, set()).add(int(line))
    return found


def advice(report):
    return " ".join(cause["mend"] for cause in report["causes"])
