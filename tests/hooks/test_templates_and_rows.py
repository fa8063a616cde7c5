"""Canaries for what hooks/templates.py, rows.py and undoing.py rely on in Django."""

import pytest
from django.contrib.auth.models import Group, Permission
from django.contrib.messages.storage.cookie import CookieStorage
from django.contrib.sessions.backends.signed_cookies import SessionStore
from django.db.models import prefetch_related_objects
from django.http import HttpResponse
from django.template import Context, Engine, Node, RequestContext, engines
from django.template.base import VariableNode

from django_stampede.hooks import events, rows, templates
from django_stampede.hooks.undoing import VisitorState


class Watcher:
    """It puts a star in place of each variable named `skipped`."""

    def __init__(self):
        self.heard = []

    def processors(self, template):
        return [lambda request: {"given": "G"}]

    def begin(self, context):
        self.heard.append("begin")

    def end(self):
        self.heard.append("end")

    def enter(self, node, context):
        self.heard.append(type(node).__name__)
        return "*" if type(node) is VariableNode and node.token.contents == "skipped" else True

    def leave(self, text):
        return False

    def looked_up(self, layers, name):
        if name in ("given", "own"):
            self.heard.append(name)


def test_a_watcher_hears_of_each_node_and_look_up_and_chooses_the_processors(rf):
    source = "{% for n in own %}{{ given }}{{ skipped }}{% endfor %}"
    context = RequestContext(rf.get("/"), {"own": [1]})
    watcher = Watcher()
    templates.watch_render(context, watcher)
    assert Engine().from_string(source).render(context) == "G*"
    nodes = ["ForNode", "own", "VariableNode", "given", "VariableNode"]
    assert watcher.heard == ["begin", *nodes, "end"]


def test_an_unwatched_node_fails_as_it_does_with_djangos_own_method():
    def failure_with(method):
        template = Engine(debug=True).from_string("\n{{ fail }}")
        context = Context({"fail": lambda: 1 / 0})
        with (
            context.render_context.push_state(template),
            context.bind_template(template),
            pytest.raises(ZeroDivisionError) as raised,
        ):
            method(template.nodelist[1], context)
        return {name: repr(value) for name, value in vars(raised.value).items()}

    assert failure_with(Node.render_annotated) == failure_with(Node.render_annotated.__wrapped__)


def test_each_context_and_each_content_is_announced(rf, monkeypatch):
    heard = []
    monkeypatch.setattr(events, "context_made", [heard.append])
    monkeypatch.setattr(events, "content_set", [heard.append])
    HttpResponse(engines["django"].from_string("text").render({}, rf.get("/")))
    assert (type(heard[0]), heard[1:]) == (RequestContext, ["text"])


def test_each_instance_of_a_query_is_announced(db, monkeypatch):
    heard = []

    def listener(instances):
        heard.extend(instances)
        return iter(heard)

    monkeypatch.setattr(events, "instances_loading", [listener])
    group = Group.objects.create(name="one")
    assert list(Group.objects.all()) == heard == [group]


def test_what_django_keeps_on_an_instance(db):
    permission = Permission.objects.select_related("content_type").first()
    Group.objects.create(name="one").permissions.add(permission)
    prefetch_related_objects([permission], "group_set")
    assert rows.attributes_of(permission).keys() == {"id", "name", "content_type_id", "codename"}
    assert list(rows.related_of(permission)) == [permission.content_type]
    [(name, prefetched)] = rows.prefetched_of(permission).items()
    assert list(rows.unprefetched(permission, name)) == list(prefetched)


def test_a_snapshot_takes_a_prefetch_of_its_own(db, django_assert_num_queries):
    group = Group.objects.create(name="one")
    twin = rows.snapshot_of(group)
    with django_assert_num_queries(0):
        rows.set_prefetched(twin, "permissions", ["member"], Permission.objects.all().query)
        assert list(twin.permissions.all()) == ["member"]
    assert not group.permissions.all()


@pytest.mark.parametrize("was_changed", [False, True])
def test_the_session_and_the_messages_are_put_back(rf, was_changed):
    saved = SessionStore()
    saved["visits"] = 1
    saved.save()
    request = rf.get("/")
    session = request.session = SessionStore(saved.session_key)
    storage = request._messages = CookieStorage(request)
    storage.add(40, "Before")
    if was_changed:
        session["visits"] = 2
    state = VisitorState(request)
    session["visits"] += 10
    list(storage)
    storage.add(40, "After")
    state.restore()
    assert (session["visits"], session.modified) == (1 + was_changed, was_changed)
    assert not storage.used and list(map(str, storage)) == ["Before"]
