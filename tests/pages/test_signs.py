"""What a view leaves on its request or its response, for outer middleware to read."""

import json
import logging
from types import SimpleNamespace

import pytest
from django.http import HttpResponse, JsonResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse

from tests.support import edit_bar, error_log
from tests.support.layers import add_layer, sets, warnings_in
from tests.support.site import is_hit, status, template

pytestmark = [pytest.mark.parametrize("through", ["middleware"]), pytest.mark.usefixtures("db")]


def texts(site, visits=3):
    return [site.get().text for _ in range(visits)]


@pytest.mark.parametrize("way", ["request", "response", "context"])
def test_a_gate_that_the_view_asks_for_holds_on_each_visit(site, way):
    def view(request):
        response = TemplateResponse(request, template("for members"), {"is_premium": True})
        if way != "context":
            (request if way == "request" else response).is_premium = True
        return response

    def paywall(request, response):
        is_premium = {
            "request": lambda: getattr(request, "is_premium", False),
            "response": lambda: getattr(response, "is_premium", False),
            "context": lambda: getattr(response, "context_data", {}).get("is_premium"),
        }[way]()
        return redirect("/join/") if is_premium and not request.user.is_authenticated else None

    add_layer(site, after=paywall)
    site.cached(view)
    assert [site.get().status_code for _ in range(3)] == [302] * 3


def test_a_header_that_the_view_asks_for_is_on_each_response(site):
    def view(request):
        request.preloads.append("</app.css>; rel=preload")
        return HttpResponse()

    def link(request, response):
        response["Link"] = ", ".join(request.preloads)

    add_layer(site, sets("preloads", lambda request: []), link)
    site.cached(view)
    assert [site.get()["Link"] for _ in range(3)] == ["</app.css>; rel=preload"] * 3


def test_middleware_may_wrap_the_data_of_a_rest_framework_response(site):
    from rest_framework.decorators import api_view
    from rest_framework.response import Response

    def envelope(request, response):
        if isinstance(response, Response):
            response.content = json.dumps({"result": response.data})

    add_layer(site, after=envelope)
    site.cached(api_view()(lambda request: Response([1])))
    assert texts(site) == ['{"result": [1]}'] * 3


def test_middleware_may_ask_for_the_class_of_a_response(site):
    def envelope(request, response):
        if isinstance(response, JsonResponse):
            return JsonResponse({"result": json.loads(response.content)})
        return None

    add_layer(site, after=envelope)
    site.cached(lambda request: JsonResponse({}))
    assert texts(site) == ['{"result": {}}'] * 3


@pytest.mark.parametrize("owner", ["request", "response"])
def test_a_flag_is_there_on_a_hit_for_a_layer_that_only_sometimes_asks(site, owner):
    def view(request):
        response = HttpResponse("for subscribers")
        {"request": request, "response": response}[owner].is_premium = True
        return response

    def meter(request, response):
        marked = {"request": request, "response": response}[owner]
        if "read_enough" in request.COOKIES and getattr(marked, "is_premium", False):
            return redirect("/join/")
        return None

    add_layer(site, sets("is_premium", lambda request: False), meter)
    site.cached(view)
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]
    assert site.visitor(read_enough="1").get().status_code == 302


@pytest.mark.parametrize(("name", "is_shared"), [("article", False), ("_memo", True)])
def test_an_object_that_a_layer_reads_keeps_the_page_out_unless_it_is_a_memo(site, name, is_shared):
    def view(request):
        if not hasattr(request, name):
            setattr(request, name, SimpleNamespace())
        return HttpResponse()

    def after(request, response):
        getattr(request, name, None)

    add_layer(site, after=after)
    site.cached(view)
    site.get()
    assert status(site.get()).startswith("hit" if is_shared else "fwd=bypass; detail=attribute")


@pytest.mark.parametrize("name", ["has_ads", "_has_ads"])
def test_a_flag_is_stored_even_if_the_first_visitor_had_that_value_already(site, name):
    def view(request):
        setattr(request, name, False)
        return HttpResponse("checkout")

    def advertise(request, response):
        response.write(" ad" if getattr(request, name) else "")

    add_layer(site, sets(name, lambda request: "paid" not in request.COOKIES), advertise)
    site.cached(view)
    site.visitor(paid="1").get()
    response = site.get()
    assert (response.text, is_hit(response)) == ("checkout", True)


@pytest.mark.parametrize("way", ["set", "extended"])
def test_an_underscore_alone_makes_no_memo(site, way):
    def view(request):
        if way == "set":
            request._scripts = ["map.js"]
        else:
            request._scripts.append("map.js")
        return HttpResponse()

    def after(request, response):
        response.write(" ".join(request._scripts))

    add_layer(site, sets("_scripts", lambda request: []), after)
    site.cached(view)
    assert texts(site) == ["map.js"] * 3


def test_a_memo_may_start_as_none(site):
    def basket_of(request):
        if request._basket is None:
            request._basket = []
        return request._basket

    add_layer(site, sets("_basket", lambda request: None), lambda r, _: basket_of(r) and None)
    site.cached(lambda request: HttpResponse(str(basket_of(request))))
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]


def test_what_no_layer_reads_costs_no_hits(site):
    site.cached(lambda request: TemplateResponse(request, template("text"), {"rows": object()}))
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]


def test_what_logging_left_on_one_visitors_request_is_not_on_the_next_ones(site):
    logger = logging.Logger("shop")
    logger.addHandler(logging.NullHandler())

    def address_of(request):
        if not hasattr(request, "address"):
            request.address = request.META["HTTP_X_REAL_IP"]
        return request.address

    def view(request):
        logger.addFilter(lambda record: address_of(request))
        logger.warning("rendered")
        logger.filters.clear()
        return HttpResponse()

    def after(request, response):
        response["X-Seen-As"] = address_of(request)

    add_layer(site, after=after)
    site.cached(view)
    addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
    assert [site.get(x_real_ip=each)["X-Seen-As"] for each in addresses] == addresses


def test_an_attribute_that_the_view_removes_is_missing_on_each_visit(site):
    def view(request):
        del request.banner
        return HttpResponse("checkout")

    def advertise(request, response):
        response.write(getattr(request, "banner", ""))

    add_layer(site, sets("banner", lambda request: " ad"), advertise)
    site.cached(view)
    assert texts(site) == ["checkout"] * 3


def test_an_object_that_a_layer_reads_only_for_some_visitors_is_there_for_them(site, caplog):
    site.outer(edit_bar.middleware)
    site.cached(lambda request: TemplateResponse(request, template("text"), {"name": "home"}))
    assert texts(site) == ["text"] * 3
    assert site.visitor(editing="1").get().text == "text edit home"
    assert "response.context_data" in warnings_in(caplog)[0]


def test_it_costs_no_hits_if_one_layer_names_it_and_another_asks_who_the_visitor_is(site):
    site.outer(error_log.middleware)
    add_layer(site, after=lambda request, response: request.COOKIES.get("nick") and None)
    site.cached(lambda request: TemplateResponse(request, template("text")))
    assert [is_hit(site.visitor(nick="ann").get()) for _ in range(2)] == [False, True]


def test_nor_if_the_view_has_not_left_what_the_layer_names(site):
    site.outer(edit_bar.middleware)
    site.page()
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]
