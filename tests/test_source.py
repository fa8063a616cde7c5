"""Rules for the source as a whole."""

import ast
import re
from collections import Counter

from testproject.servers import ROOT

SOURCES = sorted(p for p in (ROOT / "django_stampede").rglob("*") if p.suffix in (".py", ".lua"))


def test_each_race_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    defined = set(re.findall(r"^def (test_\w+)", tests, re.MULTILINE))
    for path in SOURCES:
        races = path.read_text().split("Race: ")[1:]
        named = [re.search(r"Test:[\s#-]+(test_\w+)", race) for race in races]
        assert all(found and found[1] in defined for found in named), path


def test_no_class_name_is_defined_twice():
    trees = (ast.parse(path.read_text()) for path in SOURCES if path.suffix == ".py")
    classes = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    del classes["Command"]  # Django's name for each management command
    assert [name for name, count in classes.items() if count > 1] == []
