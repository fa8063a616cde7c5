"""Applies a docs page's code to a site. The first line of each piece says which file it is."""

import os
import re
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
BY_HAND = Path(__file__).parent / "by_hand"
_HEADING = re.compile(r"^(?:# (\S+\.py)|\{# ((?:Changes to )?\S+\.html) #\})\n", re.MULTILINE)
_CHANGE = re.compile(r"({% nocache.*?%})(.*)({% endnocache %})")


def project():
    """A folder for the site's database, its media and the recipe's files."""
    return Path(os.environ["SITE_FOLDER"])


def pieces(page):
    folder = BY_HAND if os.environ.get("RECIPE") == "by hand" else DOCS
    text = (folder / page).read_text()
    for block in re.findall(r"^```(?:py|htmldjango)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        before, *rest = _HEADING.split(block)
        assert not before, f"This block names no file: {block}"
        for module, template, code in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            yield module or template, code.strip()


def apply(page, settings, package=None):
    """`settings` are a settings module's globals. `package` has the templates to be changed."""
    sys.path.insert(0, str(project()))
    for name, code in pieces(page):
        if name == "settings.py":
            exec(code, settings)
            pages = settings.setdefault("STAMPEDE_PAGES", {})
            pages["BYPASS_IF"] = ["tests.sites.harness.is_for_comparison"]
            continue
        if name != (name := name.removeprefix("Changes to ")):
            code = _wrapped((Path(package.__file__).parent / name).read_text(), code)
        (project() / name).parent.mkdir(parents=True, exist_ok=True)
        (project() / name).write_text(code)


def pattern_of(change):
    """What a line of "Changes to" goes around."""
    return ".*?".join(map(re.escape, _CHANGE.fullmatch(change)[2].split("…")))


def _wrapped(template, changes):
    for change in changes.splitlines():
        (start, inside, end), pattern = _CHANGE.fullmatch(change).groups(), pattern_of(change)
        template, count = re.subn(pattern, rf"{start}\g<0>{end}", template, flags=re.DOTALL)
        assert count == 1, f"{inside} is there {count} times"
    return template
