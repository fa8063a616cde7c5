"""State that middleware passes to the view past the request."""

import contextvars
import copy
import gc
import logging
import pickle
import sys
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import count
from types import ModuleType, SimpleNamespace

import pytest
from asgiref.local import Local
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.http import HttpResponse, QueryDict
from django.utils.decorators import method_decorator
from django.utils.functional import SimpleLazyObject
from django.views import View

from django_stampede import cache_exempt, cache_flexible
from django_stampede.hooks import variables
from django_stampede.testing import capture_refreshes, make_stale
from django_stampede.visitor import state
from tests.support.callers import eventually
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import from_template, is_hit, status, template

thread_local, asgiref_local, critical_local = threading.local(), Local(), Local(True)
variable = contextvars.ContextVar("tenant", default=None)
getters = ModuleType("tests.visitor.test_state.getters")
getters.bound = contextvars.ContextVar("bound", default=None)
getters.get_bound = getters.bound.get
getters.in_partial = contextvars.ContextVar("in partial")
getters.get_in_partial = partial(getters.in_partial.get, None)


class Holder:
    local = threading.local()


class WithDefaults(threading.local):
    def __init__(self):
        self.stack = []
        self.options = SimpleNamespace(tenant=None)
        self.connection = SimpleNamespace()


with_defaults = WithDefaults()
wrapped_local, wrapped_variable = threading.local(), contextvars.ContextVar("wrapped")
decorated = contextvars.ContextVar("decorated", default="-")


def through_attribute(local):
    def write(value):
        if value is not None:
            local.tenant = value
        elif hasattr(local, "tenant"):
            del local.tenant

    return write, lambda: getattr(local, "tenant", None)


WAYS = {
    "thread-local": through_attribute(thread_local),
    "class attribute": through_attribute(Holder.local),
    "asgiref": through_attribute(asgiref_local),
    "thread-critical": through_attribute(critical_local),
    "context variable": (variable.set, lambda: variable.get()),
    "bound get": (getters.bound.set, lambda: getters.get_bound()),
}
each_way = pytest.mark.parametrize("way", WAYS)
two_sites = pytest.mark.parametrize(
    ("through", "flavour"), [("decorator", "sync"), ("middleware", "async")]
)


@pytest.fixture(autouse=True)
def no_leftovers(monkeypatch):
    # On Python 3.11 a variable with a bound `get` counts as read, by every later test's pages too.
    for learned in (variables.index, state._names):
        monkeypatch.setattr(learned, "__dict__", vars(learned).copy())
    monkeypatch.setitem(sys.modules, getters.__name__, getters)
    yield
    for write, _ in WAYS.values():
        write(None)
    vars(thread_local).clear()


def passes(site, way, make=lambda tenant: tenant):
    """Middleware passes X-Tenant on, and leaves it there. Gives the function that reads it."""
    write, read = WAYS[way]

    def before(request):
        tenant = request.headers.get("X-Tenant")
        write(tenant and make(sys.intern(tenant)))

    add_layer(site, before)
    return read


def texts(site, tenants):
    return [site.get(**({"x_tenant": t} if t != "-" else {})).text for t in tenants]


@each_way
def test_plain_data_that_a_page_reads_makes_a_variant(site, way, caplog):
    read = passes(site, way)
    page = site.page(lambda request: read())
    assert (texts(site, "aabab"), page.runs) == (list("aabab"), 2)
    (warning,) = warnings_in(caplog)
    assert "test_state." in warning and "SHARED_ATTRIBUTES" in warning


@each_way
@two_sites
def test_a_page_that_found_it_unset_is_not_for_those_who_have_it(site, way):
    read = passes(site, way)
    site.page(lambda request: read() or "-")
    assert texts(site, "--a-b-a") == list("--a-b-a")
    assert is_hit(site.get()) and is_hit(site.get(x_tenant="a"))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "bound get"])
@two_sites
def test_state_that_only_logging_reads_costs_no_hits(site, way, caplog):
    read, logger = passes(site, way), logging.Logger("shop")
    logger.addFilter(lambda record: read())
    logger.addHandler(logging.NullHandler())
    page = site.page(lambda request: logger.warning("rendering") or "page")
    assert (set(texts(site, "abc-d")), page.runs) == ({"page"}, 1)
    assert not warnings_in(caplog)


@each_way
@two_sites
def test_an_object_is_not_shared_even_if_the_thread_still_had_it(site, way):
    tenants = {name: SimpleNamespace(name=name) for name in "ab"}
    read = passes(site, way, tenants.get)
    site.page(lambda request: read().name)
    site.route(cache_exempt(lambda request: HttpResponse()), "other/")
    site.get("/other/", x_tenant="a")
    assert status(site.get(x_tenant="a")) == "fwd=bypass; detail=request-attribute"
    assert texts(site, "ba") == list("ba")


@two_sites
def test_a_row_makes_a_variant(site):
    read = passes(site, "thread-local", lambda pk: Group(pk=pk))
    page = site.page(lambda request: str(read().pk))
    assert (texts(site, "1212"), page.runs) == (list("1212"), 2)


@pytest.mark.parametrize("kind", [threading.local, Local, partial(contextvars.ContextVar, "own")])
@two_sites
def test_a_variable_that_no_module_holds_is_not_shared_once_it_is_read(site, kind):
    own = kind()
    is_context = isinstance(own, contextvars.ContextVar)
    write, read = (own.set, lambda: own.get()) if is_context else through_attribute(own)
    add_layer(site, lambda request: write(request.headers["X-Tenant"]) and None)
    site.page(lambda request: read())
    unread = site.page("plain", at="plain/")
    assert texts(site, "abab") == list("abab")
    assert status(site.get(x_tenant="a")) == "fwd=bypass; detail=request-attribute"
    assert [site.get("/plain/", x_tenant=t).text for t in "ab"] == ["plain"] * 2
    assert unread.runs == 1


@two_sites
def test_a_wrapper_around_django_may_set_it(site):
    page = site.page(lambda request: thread_local.tenant)

    def get(tenant):
        thread_local.tenant = tenant
        return site.get().text

    assert ([get(tenant) for tenant in "abab"], page.runs) == (list("abab"), 2)


@two_sites
def test_what_a_library_keeps_for_each_thread_costs_no_hits(site):
    def uses_connection(request):
        if not hasattr(thread_local, "connection"):
            thread_local.connection = SimpleNamespace()
        return type(thread_local.connection).__name__

    pages = [site.page(uses_connection, at=at) for at in ("a/", "b/")]
    assert [is_hit(site.get(url)) for url in ("/a/", "/b/", "/a/", "/b/")] == [0, 0, 1, 1]
    assert [page.runs for page in pages] == [1, 1]


@pytest.mark.django_db
@two_sites
def test_the_request_itself_in_a_thread_local_is_watched_as_ever(site):
    add_layer(site, lambda request: setattr(thread_local, "tenant", request))
    site.page(lambda request: str(thread_local.tenant.user))
    site.get()
    assert (is_hit(site.get()), site.visitor("ann").get().text) == (True, "ann")


@pytest.mark.parametrize("way", ["context variable", "asgiref"])
def test_an_async_view_and_its_threads_are_seen(site, way):
    read = passes(site, way)

    async def view(request):
        return HttpResponse(await sync_to_async(read, thread_sensitive=False)())

    site.cached(view)
    assert texts(site, "aabb") == list("aabb")
    assert is_hit(site.get(x_tenant="a"))


@each_way
@pytest.mark.parametrize(("through", "flavour"), [("decorator", "sync"), ("decorator", "async")])
def test_a_fragment_in_an_uncached_view_follows_it_too(site, way):
    read = passes(site, way)
    source = "{% load stampede %}{% cache_flexible 60 600 f %}{{ read }}{% endcache_flexible %}"
    context = {"read": lambda: read() or "-"}
    site.route(lambda request: HttpResponse(template(source).render(context, request)))
    assert texts(site, "-ab-ab") == list("-ab-ab")


@pytest.mark.django_db(transaction=True)
@two_sites
def test_state_that_only_members_have_does_not_keep_them_from_a_guests_page(site):
    write = WAYS["thread-local"][0]
    add_layer(site, lambda request: write(request.COOKIES.get("sessionid")))
    site.page()
    site.get()
    with capture_refreshes():
        site.visitor("ann").get()
    assert is_hit(site.visitor("bob").get()) and is_hit(site.get())


def test_watching_leaves_tracers_and_profilers_alone(site):
    read = passes(site, "context variable")
    site.page(lambda request: f"{read()} {sys.gettrace()} {sys.getprofile()}")
    assert site.get(x_tenant="a").text == f"a {sys.gettrace()} {sys.getprofile()}"
    assert "django_stampede" not in repr(contextvars.ContextVar.get)


def closure(currency):
    return SimpleLazyObject(lambda: currency)


@pytest.mark.parametrize(
    "make",
    [
        closure,
        lambda currency: SimpleLazyObject(partial(str, currency)),
        lambda currency: SimpleLazyObject(currency.lower),
        lambda currency: SimpleLazyObject(lambda c=currency: c),
        lambda currency: variable.set(currency) and SimpleLazyObject(variable.get),
        lambda currency: closure(closure(currency)),
    ],
)
@two_sites
def test_what_a_lazy_attribute_closed_over_makes_a_variant(site, make):
    add_layer(site, sets("currency", lambda request: make(request.headers["X-Tenant"])))
    page = site.page(lambda request: str(request.currency))
    assert (texts(site, "abab"), page.runs) == (list("abab"), 2)


@two_sites
def test_a_lazy_attribute_that_closed_over_an_object_is_not_shared(site):
    def lazy(request):
        basket = SimpleNamespace(owner=request.headers["X-Tenant"])
        return SimpleLazyObject(lambda: basket.owner)

    add_layer(site, sets("owner", lazy))
    site.page(lambda request: str(request.owner))
    assert texts(site, "abab") == list("abab")


@two_sites
def test_the_requests_own_dict_is_no_way_round(site):
    add_layer(site, sets("tenant", lambda request: request.headers["X-Tenant"]))
    site.page(lambda request: vars(request)["tenant"])
    assert texts(site, "abab") == list("abab")


@pytest.mark.parametrize("method", ["dispatch", "get"])
@pytest.mark.parametrize("wrap", [str, lambda text: SimpleNamespace(text=text)])
@pytest.mark.parametrize("through", ["decorator"])
def test_what_setup_read_counts_where_only_a_method_is_decorated(site, method, wrap):
    @method_decorator(cache_flexible(60), name=method)
    class Page(View):
        extra = None

        def setup(self, request, *args, **kwargs):
            super().setup(request, *args, **kwargs)
            if "X-Tenant" in request.headers:
                self.tenant = wrap(request.headers["X-Tenant"])

        def get(self, request):
            tenant = getattr(self, "tenant", "-")
            return HttpResponse(getattr(tenant, "text", tenant))

    site.route(Page.as_view(extra=object()))
    assert texts(site, "-ab-ab") == list("-ab-ab")
    assert (is_hit(site.get()), is_hit(site.get(x_tenant="a"))) == (True, wrap is str)


@pytest.mark.parametrize("through", ["decorator"])
def test_two_views_from_one_factory_have_pages_of_their_own(site):
    def view_for(text):
        return cache_flexible(60)(lambda request: HttpResponse(text))

    views = {name: view_for(name) for name in "ab"}
    site.route(lambda request: views[request.headers["X-Tenant"]](request))
    assert texts(site, "abab") == list("abab")


def call(getter):
    return getter()


@pytest.mark.parametrize(
    ("target", "read"),
    [
        (variable, lambda: call(dict) or call(variable.get)),
        (getters.in_partial, lambda: getters.get_in_partial()),
    ],
)
@two_sites
def test_a_context_variable_may_be_read_through_another_callable(site, target, read):
    add_layer(site, lambda request: target.set(request.headers["X-Tenant"]) and None)
    site.page(lambda request: read())
    assert texts(site, "abab") == list("abab")


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda tenant: with_defaults.stack.append(tenant), lambda: with_defaults.stack[-1]),
        (
            lambda tenant: setattr(with_defaults.options, "tenant", tenant),
            lambda: with_defaults.options.tenant,
        ),
    ],
)
@two_sites
def test_middleware_may_change_what_a_thread_local_holds_in_place(site, write, read):
    def after(request, response):
        with_defaults.stack.clear()
        with_defaults.options.tenant = None

    add_layer(site, lambda request: write(request.headers["X-Tenant"]), after)
    site.page(lambda request: read())
    assert texts(site, "abab") == list("abab")


@two_sites
def test_what_a_thread_local_makes_for_itself_costs_no_hits(site):
    page = site.page(lambda request: type(with_defaults.connection).__name__)
    assert (len(set(texts(site, "---"))), page.runs) == (1, 1)


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (partial(setattr, wrapped_local, "shop"), lambda: wrapped_local.shop),
        (wrapped_variable.set, lambda: wrapped_variable.get()),
    ],
)
@two_sites
def test_a_wrapper_around_django_may_set_an_object(site, write, read):
    site.page(lambda request: read().name)

    def get(tenant):
        write(SimpleNamespace(name=tenant))
        return site.get().text

    try:
        assert [get(tenant) for tenant in "abab"] == list("abab")
    finally:
        vars(wrapped_local).clear()


@pytest.mark.parametrize(("through", "flavour"), [("decorator", "sync")])
def test_a_fragment_follows_what_its_views_decorator_sets_for_some(site):
    source = "{% load stampede %}{% cache_flexible 60 600 f %}{{ read }}{% endcache_flexible %}"

    def view(request):
        if "X-Tenant" in request.headers:
            decorated.set(request.headers["X-Tenant"])
        return HttpResponse(template(source).render({"read": lambda: decorated.get()}, request))

    site.route(lambda request: contextvars.copy_context().run(view, request))
    assert texts(site, "-ab-a") == list("-ab-a")


@pytest.mark.parametrize(("through", "flavour"), [("middleware", "sync")])
def test_a_module_that_the_first_request_imports_may_hold_it(site, monkeypatch):
    late = type(sys)("imported_late")
    late.local = threading.local()

    def before(request):
        monkeypatch.setitem(sys.modules, late.__name__, late)
        if "X-Tenant" in request.headers:
            late.local.tenant = request.headers["X-Tenant"]

    add_layer(site, before, lambda request, response: vars(late.local).clear())
    site.page(lambda request: getattr(late.local, "tenant", "-"))
    assert texts(site, "a-b") == list("a-b")


@pytest.mark.parametrize(("through", "flavour"), [("middleware", "sync")])
def test_a_request_that_is_left_in_a_thread_local_does_not_keep_the_earlier_ones(site):
    seen = []

    def before(request):
        thread_local.tenant = request
        seen.append(weakref.ref(request))

    add_layer(site, before)
    site.page()
    texts(site, "-" * 6)
    gc.collect()
    assert [ref() for ref in seen[1:4]] == [None] * 3


@pytest.mark.parametrize("way", ["thread-local", "asgiref", "context variable"])
@two_sites
def test_a_stale_value_that_read_it_is_refreshed_with_it(site, way, cache):
    read = passes(site, way)
    runs = count()

    def view(request):
        return HttpResponse(cache.flexible("a", (60, 600), lambda: f"{read()}{next(runs)}"))

    site.route(cache_exempt(view))
    assert texts(site, "a") == ["a0"]
    make_stale("a")
    site.get(x_tenant="a")
    eventually(lambda: cache.get("a") != "a0")
    assert cache.get("a") == "a1"


@two_sites
def test_what_middleware_put_on_a_row_is_part_of_its_variant(site):
    def shop(request):
        row = Group(pk=1)
        row.currency = request.headers["X-Tenant"]
        return row

    add_layer(site, sets("shop", shop))
    page = site.page(lambda request: request.shop.currency)
    assert (texts(site, "abab"), page.runs) == (list("abab"), 2)


@pytest.mark.parametrize("is_fragment", [False, True])
@two_sites
def test_what_middleware_put_on_a_guest_reaches_no_other(site, is_fragment):
    def before(request):
        if "X-Tenant" in request.headers:
            request.user.country = request.headers["X-Tenant"]

    add_layer(site, before)
    source = "{{ user.country|default:'-' }}"
    if is_fragment:
        source = f"{{% cache_flexible 60 600 f %}}{source}{{% endcache_flexible %}}"
    view = from_template("{% load stampede %}" + source)
    site.route(cache_exempt(view)) if is_fragment else site.page(view)
    with capture_refreshes():
        assert texts(site, "a-ba-") == list("a-ba-")


@pytest.mark.parametrize(("through", "flavour"), [("middleware", "sync")])
def test_middleware_may_send_a_visitor_to_another_view(site):
    def before(request):
        request.path_info = f"/{request.headers['X-Tenant']}{request.path_info}"

    add_layer(site, before)
    for name in "ab":
        site.page(name, at=f"{name}/page/")
    assert texts(site, "abab") == list("abab")


@pytest.mark.parametrize("is_fragment", [False, True])
@two_sites
def test_middleware_may_add_to_the_query(site, is_fragment):
    def before(request):
        request.GET = QueryDict(f"sort={request.headers['X-Tenant']}")

    add_layer(site, before)
    source = "{{ request.GET.urlencode|last }}"
    if is_fragment:
        source = f"{{% cache_flexible 60 600 f %}}{source}{{% endcache_flexible %}}"
    view = from_template("{% load stampede %}" + source)
    site.route(cache_exempt(view)) if is_fragment else site.page(view)
    assert texts(site, "abab") == list("abab")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("part", ["GET", "session"])
@pytest.mark.parametrize(("through", "flavour"), [("decorator", "sync")])
def test_a_watched_part_of_the_request_can_be_copied(site, part, duplicate):
    def view(request):
        twin = duplicate(getattr(request, part))
        return f"{twin.get('a')} {type(twin) is twin.__class__}"

    site.page(view)
    assert site.get("/page/?a=1").text == ("1 True" if part == "GET" else "None True")


carried = threading.local()


def carry():
    return nullcontext()


@pytest.mark.parametrize(("through", "flavour"), [("decorator", "sync")])
def test_a_refresh_leaves_the_requests_thread_alone(site, configure):
    cache = configure(CARRY=[f"{__name__}.carry"])
    add_layer(site, lambda request: setattr(carried, "tenant", "a"))
    own = vars(carried)
    site.route(lambda request: HttpResponse(cache.flexible("k", (60, 600), lambda: len(own))))
    cache.put("k", -1, (60, 600))
    make_stale("k")
    site.get()
    eventually(lambda: cache.get("k") != -1)
    assert cache.get("k") == len(own) == 1
    del carried.tenant


def test_cachalots_open_transactions_cost_no_hits(site, monkeypatch):
    module = ModuleType("cachalot.imitated")
    module.local = threading.local()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(variables.index, "module_count", 0)  # so that it is searched

    def query(request):
        module.local.transactions = SimpleNamespace(depth=0)

    add_layer(site, query)
    site.page(lambda request: str(module.local.transactions.depth))
    assert [is_hit(site.get()) for _ in range(3)] == [False, True, True]


def leaving(way, value):
    def view(request):
        WAYS[way][0](value)
        return "page"

    return view


def shows_in_a_header(read):
    def after(request, response):
        response["X-Left"] = str(read())

    return after


@each_way
@pytest.mark.parametrize("is_reset", [True, False])
def test_what_a_view_leaves_there_reaches_outer_middleware_on_each_visit(site, way, is_reset):
    write, read = WAYS[way]
    add_layer(site, lambda request: is_reset and write(None) and None, shows_in_a_header(read))
    for name in ("a", "b"):
        site.page(leaving(way, name), at=f"{name}/")
    names = "aaabbbaba"
    assert [site.get(f"/{name}/")["X-Left"] for name in names] == list(names)


def test_so_does_what_it_adds_to_a_list_there(site):
    def after(request, response):
        response["X-Left"] = " ".join(with_defaults.stack)
        with_defaults.stack.clear()

    add_layer(site, after=after)
    site.page(lambda request: with_defaults.stack.append("map.js") or "page")
    assert [site.get()["X-Left"] for _ in range(3)] == ["map.js"] * 3


# On Python 3.11, a variable with a bound `get` counts as read.
@pytest.mark.parametrize("way", sorted(WAYS.keys() - {"bound get"}))
def test_middleware_that_only_resets_what_a_view_has_set_costs_no_hits(site, way):
    write, _ = WAYS[way]
    add_layer(site, after=lambda request, response: write("") and None)
    site.page(leaving(way, "acme"))
    assert [is_hit(site.get()) for _ in range(3)][-1]


def test_a_field_of_an_object_there_reaches_it_too(site):
    def after(request, response):
        response["X-Left"] = with_defaults.options.tenant
        with_defaults.options.tenant = None

    add_layer(site, after=after)
    site.page(lambda request: setattr(with_defaults.options, "tenant", "acme") or "page")
    assert [site.get()["X-Left"] for _ in range(3)] == ["acme"] * 3


def test_a_flag_that_only_another_view_sets_costs_no_hits(site):
    def pin_to_primary(request, response):
        response["X-Pinned"] = getattr(thread_local, "has_written", False)
        thread_local.has_written = False

    add_layer(site, after=pin_to_primary)
    site.page(lambda request: setattr(thread_local, "has_written", True) or "saved", at="save/")
    site.page()
    site.visitor().request("post", "/save/")
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]


def deletes_if_there(request, response):
    if hasattr(thread_local, "memo"):
        del thread_local.memo


def sets_by_name(request, response, name="memo"):
    setattr(thread_local, name, None)


def clears(request, response):
    thread_local.memo.clear()


def tells_if_there(request, response):
    if hasattr(thread_local, "memo"):
        response.has_memo = True
    thread_local.memo = None


@two_sites
@pytest.mark.parametrize("after", [deletes_if_there, sets_by_name, clears, tells_if_there])
def test_to_clean_up_a_requests_memo_there_is_no_read(site, after):
    add_layer(site, after=after)
    site.page(lambda request: setattr(thread_local, "memo", {"rate": 1}) or "page")
    assert [is_hit(site.get()) for _ in range(2)] == [False, after is not tells_if_there]


@two_sites
def test_a_dict_there_may_be_filled_by_another_thread_meanwhile(site):
    class Growing(list):
        """It does what the other thread would, just as the dict is being gone through."""

        def __len__(self):
            shared[len(shared)] = None
            return 0

    shared = {"first": Growing(), "second": None}
    add_layer(site, lambda request: setattr(thread_local, "shared", shared))
    site.page()
    assert site.get().text == "page"
