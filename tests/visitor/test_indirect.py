"""Inputs that reach a render by a detour."""

import copy
import dataclasses
import logging
import pickle
from types import ModuleType

import pytest
from django.http import HttpResponse
from django.http.request import HttpHeaders
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject
from django_htmx.middleware import HtmxMiddleware

from tests.support.layers import add_layer, sets
from tests.support.site import is_hit

ALICE, BOB = {"x_key": "alice"}, {"x_key": "bob"}


def texts(site, *requests):
    return [site.get(**headers).content.decode() for headers in requests]


def logger_that_reads(read):
    logger = logging.Logger("shop")
    logger.addFilter(lambda record: read(record.request) and False)
    return lambda request: logger.warning("serving", extra={"request": request})


def memoized_partner(request):
    if not hasattr(request, "partner"):
        request.partner = request.headers["X-Key"]
    return request.partner


@pytest.mark.parametrize("memo", ["lazy", "assigned", "django-htmx"])
def test_what_logging_works_out_first_still_counts_for_the_page(site, memo):
    read, requests = memoized_partner, (ALICE, BOB)
    if memo == "lazy":
        add_layer(site, sets("partner", lambda r: SimpleLazyObject(lambda: r.headers["X-Key"])))
    elif memo == "django-htmx":
        site.outer(HtmxMiddleware)
        read, requests = lambda r: r.htmx.target, ({"hx_target": n} for n in ("alice", "bob"))
    log = logger_that_reads(lambda request: str(read(request)))
    site.page(lambda request: log(request) or f"{read(request)}")
    assert texts(site, *requests) == ["alice", "bob"]


def test_a_memo_that_only_logging_uses_does_not(site):
    log = logger_that_reads(memoized_partner)
    site.page(lambda request: log(request) or getattr(request, "title", "news"))
    site.get(**ALICE)
    assert is_hit(site.get(**BOB))


def test_a_plain_attribute_named_htmx_is_like_any_other(site):
    add_layer(site, sets("htmx", lambda request: "HX-Request" in request.headers))
    site.page(lambda request: "partial" if request.htmx else "page")
    assert texts(site, {"hx_request": "true"}, {}) == ["partial", "page"]


@pytest.mark.parametrize("name", ["X-Tenant", "Accept"])
def test_a_header_that_middleware_put_into_request_headers_counts(site, name):
    def with_tenant(request):
        added = {name: request.headers["X-Key"]} if "X-Key" in request.headers else {}
        return HttpHeaders(request.META | HttpHeaders.to_wsgi_names(added))

    add_layer(site, sets("headers", with_tenant))
    site.page(lambda request: request.headers.get(name, ""))
    assert texts(site, ALICE, BOB, {}, ALICE) == ["alice", "bob", "", "alice"]


@pytest.mark.parametrize("conditions", [{}, {"if_none_match": '"v1"'}])
def test_a_header_that_middleware_overrode_stays_overridden(site, conditions):
    add_layer(site, sets("headers", lambda r: HttpHeaders({**r.META, "HTTP_X_ROLE": "guest"})))
    site.page(lambda r: f"{r.headers['X-Role']} {r.headers.get('If-None-Match')}")
    assert texts(site, {"x_role": "admin", **conditions}) == ["guest None"]


Holder = dataclasses.make_dataclass("Holder", ["meta"])
COPIES = {
    "deepcopy": lambda request: copy.deepcopy(request.headers)["X-Key"],
    "pickle": lambda request: pickle.loads(pickle.dumps(request.headers))["X-Key"],
    "asdict": lambda request: dataclasses.asdict(Holder(request.COOKIES))["meta"]["key"],
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_works_and_counts_as_a_read_of_everything(site, how):
    site.page(COPIES[how])
    answers = [site.visitor(key=name).get(x_key=name).content for name in ("alice", "bob")]
    assert answers == [b"alice", b"bob"]


def test_an_attribute_with_a_default_on_the_class_counts(site):
    def with_default(request):
        request.__class__ = type("ShopRequest", (type(request),), {"tenant": None})
        request.tenant = request.headers["X-Key"]

    add_layer(site, with_default)
    site.page(lambda request: request.tenant)
    assert texts(site, ALICE, BOB) == ["alice", "bob"]


@pytest.mark.parametrize("flavour", ["async"])
def test_plain_data_in_the_scope_is_part_of_the_variant(site):
    add_layer(site, lambda request: request.scope.update(state={"of": request.headers["X-Key"]}))
    page = site.page(lambda request: request.scope["state"]["of"])
    assert (texts(site, ALICE, BOB, ALICE), page.runs) == (["alice", "bob", "alice"], 2)


def test_an_attribute_may_be_lazy_for_one_visitor_and_plain_for_the_next(site):
    add_layer(site, sets("plan", lambda r: r.headers.get("X-Key") or SimpleLazyObject(str)))
    page = site.page(lambda request: f"{request.plan}")
    assert (texts(site, {}, ALICE, {}), page.runs) == (["", "alice", ""], 2)


@pytest.mark.parametrize("through", ["middleware"])
def test_a_urlconf_that_middleware_chose_is_part_of_the_key(site):
    beta = ModuleType("beta")
    beta.urlpatterns = [path("page/", lambda request: HttpResponse("beta"))]
    add_layer(site, lambda r: setattr(r, "urlconf", beta) if "X-Key" in r.headers else None)
    site.page("public")
    assert texts(site, ALICE, {}, BOB) == ["beta", "public", "beta"]


class AddsArgument(MiddlewareMixin):
    def process_view(self, request, view, args, kwargs):
        kwargs["who"] = request.headers["X-Key"]


def test_an_argument_that_process_view_added_is_part_of_the_key(site):
    site.outer(AddsArgument)
    site.cached(lambda request, who: HttpResponse(who))
    assert texts(site, ALICE, BOB) == ["alice", "bob"]
    assert is_hit(site.get(**ALICE))
