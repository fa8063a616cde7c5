"""A canary for each private name in private.py. Each makes the dependency itself set the name."""

import ast
import asyncio
import contextvars
import importlib.util
import inspect
import io
import socket
from pathlib import Path

import django
import jinja2
import pytest
import redis
from asgiref.local import Local
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from csp import decorators as django_csp
from csp.middleware import CSPMiddleware
from django.contrib import messages
from django.contrib.auth.middleware import AuthenticationMiddleware
from django.contrib.messages.middleware import MessageMiddleware
from django.core.handlers.base import BaseHandler
from django.core.management.base import OutputWrapper
from django.db import connection, transaction
from django.db.transaction import non_atomic_requests
from django.http import FileResponse, HttpResponse
from django.middleware.csrf import get_token
from django.template import RequestContext, Template
from django.utils import timezone, translation
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject, lazy
from django.utils.module_loading import import_string
from django.views.decorators.cache import cache_page
from django.views.decorators.clickjacking import xframe_options_exempt
from django_redis.cache import RedisCache
from django_redis.client import DefaultClient
from django_redis.compressors.identity import IdentityCompressor
from django_redis.pool import ConnectionFactory
from rest_framework.request import Request

from django_stampede.hooks import events, private
from testproject.servers import ROOT


def view(request):
    return HttpResponse()


def test_no_other_module_touches_a_private_name():
    trees = {
        path: ast.parse(path.read_text())
        for path in (ROOT / "django_stampede").rglob("*.py")
        if path.parent.name != "hooks"
    }
    # Documented despite the underscore: Django's model API, and NamedTuple's.
    public = {
        "_meta",
        "_state",
        "_default_manager",
        "_base_manager",
        "_replace",
        "_fields",
        "_make",
        "_asdict",
    }

    def is_foreign(node):
        if isinstance(node, ast.Attribute):
            is_ours = getattr(node.value, "id", "") in ("self", "cls") or node.attr in ours
            return not is_ours and node.attr
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            return getattr(node.args[1], "value", None)
        return isinstance(node, ast.alias) and node.name

    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    ours = {
        node.attr
        for _, node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
    }
    found = {(file, name) for file, node in nodes if isinstance(name := is_foreign(node), str)}
    hidden = {(f, n) for f, n in found if n.startswith("_") and not n.startswith("__")}
    assert {(file, name) for file, name in hidden if name not in public} == set()


def test_restore_context():
    variable, context = contextvars.ContextVar("canary"), contextvars.Context()
    context.run(variable.set, 7)
    private.restore_context(context)
    assert variable.get() == 7


def test_asgirefs_variables():
    async def request():
        Local().tenant = local.tenant = 1
        async with ThreadSensitiveContext():
            return await sync_to_async(contextvars.copy_context)()

    local = Local()
    names = [variable.name for variable in contextvars.Context().run(asyncio.run, request())]
    assert names and all(name.startswith(private.ASGIREF_VARIABLES) for name in names)


def test_what_an_asgiref_local_holds():
    local, per_thread = Local(), Local(thread_critical=True)
    assert private.attributes_of_local(local) == {}
    local.tenant = per_thread.tenant = "acme"
    assert private.attributes_of_local(local) == {"tenant": "acme"}
    assert private.thread_local_in(local) is None
    assert private.thread_local_in(per_thread).tenant == "acme"


def test_a_module_that_is_being_imported(tmp_path, monkeypatch):
    (tmp_path / "half_imported.py").write_text(
        "import sys\n"
        "from django_stampede.hooks import private\n"
        "was = private.is_being_imported(sys.modules[__name__])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("half_imported")
    assert module.was and not private.is_being_imported(module)


def test_what_a_lazy_object_was_given():
    assert private.given_to_lazy(lazy_object := SimpleLazyObject(int)) is int
    assert private.evaluate_lazy(lazy_object) == 0
    assert "'acme'" in repr(private.given_to_lazy(lazy(str, str)("acme")))
    assert "'acme'" in repr(private.given_to_lazy(lazy(str, str)(object="acme")))


def test_short_lived_loops():
    async def ask():
        return private.is_short_lived(asyncio.get_running_loop())

    assert (async_to_sync(ask)(), asyncio.run(ask())) == (True, False)


@pytest.mark.parametrize("under", ["asyncio.run", "async_to_sync", "a request"])
def test_the_sync_thread(under):
    async def ask():
        test = private.sync_thread_test()
        await sync_to_async(int)()  # a pool lists its thread only once that has started
        return await sync_to_async(test)(), await asyncio.to_thread(test)

    async def request():
        async with ThreadSensitiveContext():
            return await ask()

    if under == "async_to_sync":
        assert async_to_sync(ask)() == (True, False)
    else:
        assert contextvars.Context().run(
            asyncio.run, request() if under == "a request" else ask()
        ) == (True, False)


def test_the_header_store():
    response = HttpResponse(headers={"X-Given": "1"})
    store = private.header_store(response)
    store["x-set"] = "X-Set", "2"
    assert (store["x-given"], response["x-set"]) == (("X-Given", "1"), "2")
    assert ("X-Set", "2") in response.items()


def test_csrf(rf):
    token = get_token(request := rf.get("/"))
    assert request.META[private.CSRF_USED]
    assert private.unmask_csrf_token(token) == request.META[private.CSRF_SECRET]


def test_django_csps_nonce_and_overrides(rf):
    def with_nonce(request):
        assert private.used_nonce(request) == ""
        assert str(request.csp_nonce) == private.used_nonce(request)
        return HttpResponse()

    CSPMiddleware(with_nonce)(rf.get("/"))
    decorated = xframe_options_exempt(view)
    for report_only in (False, True):
        decorated = django_csp.csp_exempt(REPORT_ONLY=report_only)(decorated)
        for decorator in (django_csp.csp, django_csp.csp_update, django_csp.csp_replace):
            decorated = decorator({"img-src": ["x"]}, REPORT_ONLY=report_only)(decorated)
    added = vars(decorated(rf.get("/"))).keys() - vars(HttpResponse()).keys()
    assert len(added) == 9 and added <= set(private.RESPONSE_ATTRIBUTES)


@pytest.mark.skipif(django.VERSION < (6, 0), reason="Django has had CSP since 6.0")
def test_djangos_nonce_and_overrides(rf):
    from django.middleware.csp import ContentSecurityPolicyMiddleware, get_nonce
    from django.views.decorators.csp import csp_override, csp_report_only_override

    ContentSecurityPolicyMiddleware(view)(request := rf.get("/"))
    assert private.used_nonce(request) == ""
    assert str(get_nonce(request)) == private.used_nonce(request)
    response = csp_override({})(csp_report_only_override({})(view))(request)
    added = vars(response).keys() - vars(HttpResponse()).keys()
    assert len(added) == 2 and added <= set(private.RESPONSE_ATTRIBUTES)


def test_messages(rf):
    request = rf.get("/")
    request.session = {}
    MessageMiddleware(view).process_request(request)
    assert not private.has_queued_messages(storage := private.message_storage(request))
    messages.info(request, "Saved")
    assert private.has_queued_messages(storage) and private.queued_messages(storage)
    request.build_absolute_uri()
    assert private.HOST_MEMO in vars(request)


def test_the_lazy_user(rf):
    request = rf.get("/")
    request.session = {}
    AuthenticationMiddleware(view).process_request(request)
    assert private.is_unevaluated(request.user)
    assert private.module_that_loads(request.user) == AuthenticationMiddleware.__module__
    assert request.user.is_anonymous and not private.is_unevaluated(request.user)


def test_an_evaluated_lazy_object():
    seven = SimpleLazyObject(lambda: 7)
    assert seven == 7 and type(private.unwrap_lazy(seven)) is int


def test_the_current_frame():
    assert private.current_frame(0).f_code.co_name == "test_the_current_frame"


def test_what_django_keeps_on_a_request(rf):
    (request := rf.post("/")).session = {}
    assert request.body and not request.POST
    AuthenticationMiddleware(view).process_request(request)
    MessageMiddleware(view).process_request(request)
    assert request.user.is_anonymous
    hidden = {name for name in vars(request).keys() - dir(type(request)) if name.startswith("_")}
    assert hidden <= {*private.REQUEST_ATTRIBUTES, *private.COVERED_ATTRIBUTES}


def test_django_components_markers():
    # Read, not imported: tests/support/real_fragments.py runs it in a process of its own.
    (folder,) = importlib.util.find_spec("django_components").submodule_search_locations
    source = "".join(path.read_text() for path in Path(folder).glob("*.py"))
    assert all(
        name in source for name in (*private.COMPONENT_MARKERS, private.COMPONENT_FILL_SEARCH)
    )


def test_drfs_request(rf):
    assert private.unwrap_drf_request(Request(request := rf.get("/"))) is request


def test_responses():
    assert [private.own_reason_phrase(HttpResponse(reason=r)) for r in (None, "Yes")] == [
        None,
        "Yes",
    ]
    assert private.resource_closers(FileResponse(file := io.BytesIO())) == [file.close]


class Hooked(MiddlewareMixin):
    def process_template_response(self, request, response):
        return "hooked"


def test_template_response_hooks(settings):
    settings.MIDDLEWARE = [f"{__name__}.Hooked"]
    (handler := BaseHandler()).load_middleware()
    assert [hook(None, None) for hook in private.template_response_hooks(handler)] == ["hooked"]


def test_a_commands_stream():
    assert private.raw_stream(OutputWrapper(stream := io.StringIO())) is stream


def test_django_redis(deployment):
    url, options = deployment.primaries[0].url, {"IGNORE_EXCEPTIONS": True}
    backend = RedisCache(url, {"OPTIONS": options})
    assert private.backend_state(backend) == (DefaultClient, True, False)
    urls, given, serializer, compressor = private.client_state(backend.client)
    assert (urls, given, type(compressor)) == ([url], options, IdentityCompressor)
    assert serializer.loads(backend.client.encode("x")) == "x"

    assert private.kept_client(backend) is backend.client
    private.keep_client(backend, replacement := object())
    assert backend.client is replacement

    shared, own = ConnectionFactory({}), ConnectionFactory({})
    private.stop_sharing_pools(own)
    assert own.connect(url).connection_pool is not shared.connect(url).connection_pool


def test_a_connections_socket(server):
    with server.client() as pinned:
        assert isinstance(private.socket_of(pinned.connection), socket.socket)


def test_each_csrf_token_is_reported(rf, monkeypatch):
    heard = []
    monkeypatch.setattr(events, "csrf_token_made", [heard.append])
    assert [get_token(rf.get("/")), get_token(rf.get("/"))] == heard


def test_the_lazy_nonce(rf):
    middlewares = [CSPMiddleware]
    if django.VERSION >= (6,):
        middlewares.append(import_string("django.middleware.csp.ContentSecurityPolicyMiddleware"))
    for middleware in middlewares:
        request = rf.get("/")
        assert private.lazy_nonce(request) is None
        middleware(view).process_request(request)
        assert str(private.lazy_nonce(request)) == private.used_nonce(request) != ""


def test_djangos_page_cache_marks_its_requests(rf):
    request = rf.get("/")
    assert not private.is_for_djangos_page_cache(request)
    cache_page(0)(view)(request)
    assert private.is_for_djangos_page_cache(request)


def test_non_atomic_views():
    assert private.non_atomic_aliases(non_atomic_requests(lambda request: None)) == {"default"}


def test_the_context_processors_output(rf):
    context = RequestContext(rf.get("/"), {"own": 1}, [lambda request: {"given": 2}])
    with context.bind_template(Template("")):
        assert private.processor_output(context).keys() & {"own", "given"} == {"given"}
        assert private.processor_output(context.new()) is None


def test_ifchanged():
    sources = (f"{{% ifchanged {given} %}}{{% endifchanged %}}" for given in ("", "n"))
    assert [private.compares_output(Template(s).nodelist[0]) for s in sources] == [True, False]


def test_a_test_cases_blocks_are_told_from_others(db):
    with transaction.atomic():
        assert [*map(private.is_test_case_block, connection.atomic_blocks)] == [True, False]


def test_a_jinja_frame_gives_its_templates_line():
    def line():
        frames = (each.frame for each in inspect.stack(0) if each.filename == "<template>")
        return private.source_line(frame := next(frames), frame.f_lineno)

    assert jinja2.Template("\n\n{{ line() }}").render(line=line).strip() == "3"


def test_whether_a_language_or_zone_was_activated():
    def seen():
        return private.has_activated_language(), private.has_activated_zone()

    def steps():
        yield seen()
        translation.activate("de")
        yield seen()
        timezone.activate("Europe/Oslo")
        yield seen()

    assert contextvars.Context().run(list, steps()) == [(False, False), (True, False), (True, True)]


def test_a_pipeline_goes_in_one_piece():
    connection, commands = redis.Connection(), [("DEL", "a"), ("SET", "b", b"x" * 10_000)]
    assert len(connection.pack_commands(commands)) > 1
    private.send_in_one_piece(connection := redis.Connection(), 64_000)
    assert len(connection.pack_commands(commands)) == 1
