"""A site's own middleware may log visitors in, and pass things on, in ways of its own."""

from contextvars import ContextVar
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group, User
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.urls import get_script_prefix, register_converter, set_script_prefix
from django.urls.converters import StringConverter
from django.utils import translation
from django.utils.functional import SimpleLazyObject

from tests.support.layers import add_layer, sets
from tests.support.site import is_hit

pytestmark = [pytest.mark.parametrize("through", ["middleware"]), pytest.mark.usefixtures("db")]


def without_auth_middleware(site):
    site.settings.MIDDLEWARE = [each for each in site.settings.MIDDLEWARE if ".auth." not in each]


@pytest.mark.parametrize("guest", ["none", "absent"])
def test_a_member_does_not_get_the_page_of_a_guest_with_no_user(site, guest):
    def log_in(request):
        if "jwt" in request.COOKIES:
            request.user = User(username=request.COOKIES["jwt"])
        elif guest == "none":
            request.user = None

    without_auth_middleware(site)
    add_layer(site, log_in)
    site.page(lambda request: f"Hello, {getattr(request, 'user', None) or 'guest'}")
    assert [site.get().text, site.visitor(jwt="ann").get().text] == ["Hello, guest", "Hello, ann"]


def refuse():
    raise PermissionDenied


@pytest.mark.parametrize(
    "user",
    [
        lambda: {"sub": "ann"},
        lambda: SimpleLazyObject(lambda: None),
        lambda: SimpleLazyObject(refuse),
    ],
    ids=["claims", "lazy none", "lazy error"],
)
def test_a_user_need_not_be_djangos(site, user):
    add_layer(site, sets("user", lambda request: user()))
    site.page()
    assert [site.get().status_code for _ in range(2)] == [200] * 2


def test_a_view_may_ask_django_for_the_visitors_language(site):
    site.settings.MIDDLEWARE = [each for each in site.settings.MIDDLEWARE if "Locale" not in each]
    site.page(translation.get_language_from_request)
    assert [site.visitor(django_language="de").get().text, site.get().text] == ["de", "en"]


def test_middleware_may_set_a_language_code_that_it_does_not_activate(site):
    add_layer(site, sets("LANGUAGE_CODE", lambda request: request.COOKIES.get("content", "en")))
    site.page(lambda request: request.LANGUAGE_CODE)
    assert [site.visitor(content="de").get().text, site.get().text] == ["de", "en"]


def test_middleware_may_set_the_script_prefix(site):
    add_layer(site, lambda request: set_script_prefix(request.headers.get("X-Prefix", "/")))
    site.page(lambda request: get_script_prefix())  # as each {% url %} does
    try:
        assert [site.get(x_prefix="/app/").text, site.get().text] == ["/app/", "/"]
    finally:
        set_script_prefix("/")


def test_middleware_may_override_a_field_of_a_row(site):
    def shop_of(request):
        shop = Group.objects.get()
        shop.name = request.COOKIES.get("brand", shop.name)
        return shop

    Group.objects.create(name="plain")
    add_layer(site, sets("shop", shop_of))
    site.page(lambda request: request.shop.name)
    assert [site.visitor(brand="own").get().text, site.get().text] == ["own", "plain"]


@pytest.mark.parametrize("owner", ["user", "shop"])
def test_an_object_that_middleware_put_on_a_guest_or_a_row_reaches_no_other(site, owner):
    def add_basket(request):
        request.shop = Group.objects.get()
        getattr(request, owner).basket = SimpleNamespace(items=request.COOKIES.get("basket", ""))

    Group.objects.create(name="shop")
    add_layer(site, add_basket)
    site.page(lambda request: getattr(request, owner).basket.items)
    assert [site.visitor(basket=each).get().text for each in ("pills", "tea")] == ["pills", "tea"]


def test_middleware_may_choose_the_function_of_a_lazy_attribute(site):
    def plan_of(request):
        if "paid" in request.COOKIES:
            return SimpleLazyObject(lambda: "paid")
        return SimpleLazyObject(lambda: "free")

    add_layer(site, sets("plan", plan_of))
    site.page(lambda request: str(request.plan))
    assert [site.visitor(paid="1").get().text, site.get().text] == ["paid", "free"]


def test_middleware_may_choose_among_its_own_methods(site):
    class Plans:
        def __init__(self):
            self.get_response = None

        def paid(self):
            return "paid"

        def free(self):
            return "free"

        def __call__(self, request):
            return SimpleLazyObject(self.paid if "paid" in request.COOKIES else self.free)

    add_layer(site, sets("plan", Plans()))
    site.page(lambda request: str(request.plan))
    assert [site.visitor(paid="1").get().text, site.get().text] == ["paid", "free"]


def test_a_row_that_middleware_loaded_shows_its_latest_fields(site):
    Group.objects.create(name="old")
    add_layer(site, sets("shop", lambda request: Group.objects.get()))
    site.page(lambda request: request.shop.name)
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]
    Group.objects.update(name="new")
    assert site.get().text == "new"


@pytest.mark.parametrize("owner", ["user", "shop"])
def test_what_a_lazy_object_on_a_guest_or_a_row_closed_over_counts(site, owner):
    def add_basket(request):
        request.shop = Group.objects.get()
        items = request.COOKIES["basket"]
        getattr(request, owner).basket = SimpleLazyObject(lambda: items)

    Group.objects.create(name="shop")
    add_layer(site, add_basket)
    site.page(lambda request: str(getattr(request, owner).basket))
    assert [site.visitor(basket=each).get().text for each in ("pills", "tea")] == ["pills", "tea"]


@pytest.mark.parametrize("owner", ["user", "shop"])
def test_one_that_closed_over_only_its_owner_costs_no_hits(site, owner):
    def add_title(request):
        request.shop = Group.objects.get()
        held = getattr(request, owner)
        held.title = SimpleLazyObject(lambda: str(held))

    Group.objects.create(name="shop")
    add_layer(site, add_title)
    site.page(lambda request: str(getattr(request, owner).title))
    assert [is_hit(site.get()) for _ in range(2)] == [False, True]


shop = ContextVar("shop")


class InShopConverter(StringConverter):
    def to_python(self, value):
        name = f"{shop.get()} {value}"
        return Group.objects.get(name=name) if value == "row" else name


register_converter(InShopConverter, "in_shop")


@pytest.mark.parametrize("kind", ["row", "text"])
def test_a_url_converter_may_give_each_tenant_its_own_argument(site, kind):
    if site.is_async and kind == "row":
        pytest.skip("Under ASGI, Django does not let a converter run a query.")
    names = [f"{each} {kind}" for each in "abab"]
    Group.objects.bulk_create([Group(name=name) for name in names[:2]])
    add_layer(site, lambda request: shop.set(request.COOKIES["shop"]) and None)
    site.cached(lambda request, found: HttpResponse(str(found)), "<in_shop:found>/")
    responses = [site.visitor(shop=each).get(f"/{kind}/") for each in "abab"]
    assert [each.text for each in responses] == names
    assert [is_hit(each) for each in responses] == [False, False, True, True]


def group_with(**attributes):
    group = Group(pk=1, name="")
    vars(group).update(attributes)
    return group


ARGUMENTS = {
    "queryset": (lambda: Group.objects.filter(name=shop.get()), lambda found: found[0].name),
    "lazy": (lambda: SimpleLazyObject(lambda: shop.get()), str),
    "changed": (lambda: group_with(name=shop.get()), lambda found: found.name),
    "annotated": (lambda: group_with(price=shop.get()), lambda found: found.price),
}


class ChoosingConverter(StringConverter):
    def to_python(self, value):
        return ARGUMENTS[value][0]()


register_converter(ChoosingConverter, "choosing")


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_an_argument_is_compared_as_an_attribute_is(site, kind):
    show = ARGUMENTS[kind][1]
    Group.objects.bulk_create([Group(name=name) for name in "ab"])
    add_layer(site, lambda request: shop.set(request.COOKIES["shop"]) and None)
    site.cached(lambda request, found: HttpResponse(show(found)), "<choosing:found>/")
    responses = [site.visitor(shop=each).get(f"/{kind}/") for each in "abab"]
    assert [each.text for each in responses] == list("abab")
    assert is_hit(responses[-1]) is (kind != "queryset")
