"""Warnings for what costs a page or fragment its hits, so that no site loses them in silence."""

import logging

from django.core.signals import setting_changed

from django_stampede.core.capture import current_tracer
from django_stampede.runtime.primitives import BoundedDict
from django_stampede.visitor.reasons import Evidence, Finding

logger = logging.getLogger("django_stampede")
_warned: BoundedDict[bool] = BoundedDict()
setting_changed.connect(lambda **kwargs: _warned.clear(), weak=False)


def warn_once(about: str, message: str) -> None:
    """Once in each process for each `about`. `explain_cache` has a report of its own."""
    if not (_warned.get(about) or current_tracer()):
        _warned.put(about, True)
        logger.warning("%s", message)


def warn_of(
    subject: str, finding: Finding, evidence: Evidence, remedy: str = "", line: str = ""
) -> None:
    """Name the input, the line and the remedy. `line` is for where no read is to blame."""
    reason = finding.reason
    lines = [evidence.inputs[event].line for event in finding.events if event in evidence.inputs]
    if reason.detail == "write":
        lines = [evidence.writes.get(finding.name) or next(iter(evidence.writes.values()))]
    elif reason.detail == "random":
        lines = [evidence.random_order]
    line = lines[0] if lines else line
    where = f", at {line}" if line else ""
    text = finding.fill_in(f"{reason.message} {remedy or reason.remedy}")
    warn_once(f"{subject} {reason.message} {finding.name}", f"{subject}{where}: {text}")
