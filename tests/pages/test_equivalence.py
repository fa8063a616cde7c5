"""On random sites, each visitor gets what the same site would give her with no cache."""

import contextvars
import copy
import random
import time
from functools import partial

import pytest
from django.contrib import messages
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.utils.cache import patch_cache_control, patch_vary_headers
from django.utils.functional import SimpleLazyObject

from django_stampede import cache_exempt, invalidate_url
from django_stampede.testing import capture_refreshes
from tests.support.callers import results, together
from tests.support.layers import add_layer
from tests.support.site import from_template, is_hit
from tests.support.visitors import CONSULTS

pytestmark = pytest.mark.django_db
PAGES = 12
HEADERS = ["X-Key", "Referer", "User-Agent", "HX-Request", "Accept", "X-Requested-With", "X-Plan"]
# The view sees it, and the watch cannot. Only what outer layers add to the response tells.
unseen = contextvars.ContextVar("unseen")


def shows_token(request):
    get_token(request)
    return request.META["CSRF_COOKIE"] if "csrftoken" in request.COOKIES else ""


def picks_group(request):
    request.group = request.COOKIES.get("group") or unseen.get()
    return request.group


STOCK_READS = [
    *CONSULTS.values(),
    shows_token,
    from_template("{% for m in messages %}{{ m }}{% endfor %}"),
    lambda request: request.session.get("secret", ""),
    lambda request: request.COOKIES.get("secret", ""),
    lambda request: request.headers.get("Authorization", ""),
    lambda request: request.GET.get("utm_source", ""),
    lambda request: "public",
]


def random_read(chance):
    header = chance.choice(HEADERS)
    key = chance.choice(["REMOTE_ADDR", "REMOTE_USER", f"HTTP_{header.upper().replace('-', '_')}"])
    attribute = chance.choice(["plan", "lazy_key", "member"])
    return chance.choice(
        [
            *chance.sample(STOCK_READS, 2),
            lambda request: request.headers.get(header, ""),
            lambda request: request.META.get(key, ""),
            lambda request: str(getattr(request, attribute, "")),
        ]
    )


def before(request):
    request.plan = request.headers.get("X-Plan", "free")
    request.lazy_key = SimpleLazyObject(lambda: request.headers.get("X-Key", ""))
    if "secret" in request.COOKIES:
        request.member = {"id": request.COOKIES["secret"]}
    unseen.set(request.headers["X-Visitor"])


# Each is a further read for the view, and what an outer layer then does to its response.
OUTER = [
    (lambda r: unseen.get(), lambda r, response: patch_vary_headers(response, ["X-Visitor"])),
    (lambda r: unseen.get(), lambda r, response: patch_cache_control(response, private=True)),
    (picks_group, lambda r, response: response.set_cookie("group", getattr(r, "group", "none"))),
    (lambda r: "", lambda r, response: response.set_cookie("seen", "1")),
    *[(lambda r: "", lambda r, response: None)] * 4,
]


def confide(request):
    if request.POST["where"] == "session":
        request.session["secret"] = request.POST["secret"]
    else:
        messages.info(request, request.POST["secret"])
    return HttpResponse()


def mixed(parts, request):
    outputs = [part(request) for part in parts]
    rendered = [o.render() if hasattr(o, "render") else o for o in outputs]
    time.sleep(0.002)  # so that a burst overlaps
    return HttpResponse("|".join(o if isinstance(o, str) else o.content.decode() for o in rendered))


def build_site(site, chance):
    afters = {}
    for n in range(PAGES):
        read, afters[str(n)] = OUTER[n % len(OUTER)]
        view = partial(
            mixed, [read, *(random_read(chance) for _ in range(chance.randint(n > 2, 2)))]
        )
        site.cached(lambda request, view=view: view(request), f"{n}/")
        site.route(cache_exempt(view), f"{n}/uncached/")
    site.route(confide, "confide/")

    def after(request, response):
        if change := afters.get(request.path.split("/")[1]):
            change(request, response)

    add_layer(site, before, after, index=0)


class Person:
    def __init__(self, site, chance, n):
        self.site, self.secret = site, f"s3c{n}"
        cookies = {"secret": self.secret, "csrftoken": self.secret.ljust(32, "x"), "_ga": str(n)}
        carried = {name: value for name, value in cookies.items() if chance.random() < 0.4}
        self.browser = site.visitor(self.secret if n < 3 else None, **carried)
        self.headers = {h: f"{h}/{chance.randrange(2)}" for h in HEADERS if chance.random() < 0.3}
        self.headers["X-Visitor"] = self.secret
        self.meta = (
            {"client": [f"10.0.0.{n}", 0]} if site.is_async else {"REMOTE_ADDR": f"10.0.0.{n}"}
        )
        if not site.is_async and chance.random() < 0.3:
            self.meta["REMOTE_USER"] = self.secret

    def check(self, url, query="", **headers):
        twin = self.site.visitor()
        twin.client.cookies = copy.deepcopy(self.browser.client.cookies)
        expected = self._get(twin, f"{url}uncached/{query}", headers)
        response = self._get(self.browser, url + query, headers)
        assert essence(response, self.secret) == essence(expected, self.secret)
        return is_hit(response)

    def _get(self, browser, url, headers):
        client = browser.client
        if self.site.is_async:  # its `defaults` would be sent as headers
            client.request = lambda **scope: type(client).request(client, **scope | self.meta)
        else:
            client.defaults.update(self.meta)
        return browser.request("get", url, headers=self.headers | headers)


def essence(response, secret):
    # A link with ignored parameters may get the clean URL's page, but never another link's.
    content = response.content.decode().replace(f"from-{secret}", "")
    cookies = {
        name: response.cookies[name].value for name in {"group", "seen"} & {*response.cookies}
    }
    return response.status_code, content, cookies, response.get("Cache-Control")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("flavour", ["sync", pytest.param("async", marks=pytest.mark.slow)])
def test_each_response_is_that_of_the_uncached_site(site, seed):
    chance = random.Random(f"{seed} {site.through} {site.is_async}")
    build_site(site, chance)
    people = [Person(site, chance, n) for n in range(8)]
    for n in range(4):
        # Those without a session: other threads do not see this test's users.
        burst = iter(people[3:])
        results(together(5, lambda burst=burst, n=n: next(burst).check(f"/{n}/")))
    hits = 0
    for _ in range(70):
        person, url, roll = chance.choice(people), f"/{chance.randrange(PAGES)}/", chance.random()
        if roll < 0.03:
            data = {"secret": person.secret, "where": chance.choice(["session", "message"])}
            person.browser.request("post", "/confide/", data=data, headers=person.headers)
        elif roll < 0.15:
            invalidate_url(url, soft=chance.random() < 0.5)
        headers = {"Authorization": person.secret} if chance.random() < 0.05 else {}
        query = f"?utm_source=from-{person.secret}" if chance.random() < 0.1 else ""
        with capture_refreshes():
            hits += person.check(url, query, **headers)
    assert hits > 2
