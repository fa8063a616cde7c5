"""Small random sites answer each visitor as they do with no cache.

A seed decides a site and a series of visits. That series is played twice, with the cache and with
Django's DummyCache. Each part of a page prints its own name, so a failure says which one was wrong.
"""

import contextvars
import random
import re
import threading
from collections import Counter
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from asgiref.local import Local
from asgiref.sync import sync_to_async
from django.contrib import messages
from django.contrib.auth.models import Group
from django.shortcuts import render
from django.utils.cache import patch_vary_headers
from django.utils.decorators import method_decorator
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext
from django.views import View

from django_stampede import cache_exempt, cache_flexible, invalidate_url, memoize
from django_stampede.testing import capture_refreshes
from tests.support.layers import add_layer
from tests.support.site import Site

pytestmark = pytest.mark.django_db
PAGES = 6
VISITS = 90
thread_local, asgiref_local = threading.local(), Local()
variable = contextvars.ContextVar("random tenant", default="")
request_id = contextvars.ContextVar("random request id")
request_ids = count()


# Middleware passes a visitor's tenant on in these ways.


def keep_on(owner, name, value):
    if value:
        setattr(owner, name, value)
    elif hasattr(owner, name):
        delattr(owner, name)


def as_lazy(tenant):
    return tenant and SimpleLazyObject(lambda: tenant)


def as_object(tenant):
    return tenant and SimpleNamespace(name=tenant)


WRITES = {
    "attribute": lambda request, tenant: keep_on(request, "tenant", tenant),
    "lazy": lambda request, tenant: keep_on(request, "lazy", as_lazy(tenant)),
    "object": lambda request, tenant: keep_on(request, "basket", as_object(tenant)),
    "closure": lambda request, tenant: keep_on(request, "closure", tenant and (lambda: tenant)),
    "thread_local": lambda request, tenant: keep_on(thread_local, "tenant", tenant),
    "local_object": lambda request, tenant: keep_on(thread_local, "basket", as_object(tenant)),
    "local_request": lambda request, tenant: keep_on(thread_local, "request", request),
    "asgiref": lambda request, tenant: keep_on(asgiref_local, "tenant", tenant),
    "variable": lambda request, tenant: variable.set(tenant),
}


@memoize(60)
def translated():
    return gettext("Yes")


STATE = {
    "thread_local": lambda: getattr(thread_local, "tenant", ""),
    "local_object": lambda: getattr(thread_local, "basket", ""),
    "local_request": lambda: getattr(thread_local, "request", ""),
    "asgiref": lambda: getattr(asgiref_local, "tenant", ""),
    "variable": lambda: variable.get(),
    "translated": translated,
}


def state(request):
    return {"state": STATE}


def currency(request):
    return {"currency": request.COOKIES.get("currency", "")}


def notice(request):
    return {"notice": request.session.pop("notice", "")}


# What a template can print. The first two kinds leave a page shared.
HARMLESS = {"text": "text", "translation": "{% translate 'No' %}"}
OF_THE_URL = {
    "path": "{{ request.path }}",
    "host": "{{ request.get_host }}",
    "absolute": "{{ request.build_absolute_uri|slice:':18' }}",
    "parameter": "{{ request.GET.page }}",
    "memoized": "{{ state.translated }}",
}
PERSONAL = {
    "user": "{{ user }}",
    "perms": "{% if perms.auth %}staff{% endif %}",
    "session": "{{ request.session.colour }}",
    "messages": "{% for message in messages %}{{ message }}{% endfor %}",
    "cookie": "{{ request.COOKIES.currency }}",
    "header": "{{ request.headers.x_plan }}",
    "htmx": "{{ request.headers.hx_request }}",
    "campaign": "{{ request.GET.utm_source }}",
    "posted": "{{ request.POST.secret }}",
    "processor": "{{ currency }}",
    "popping_processor": "{{ notice }}",
    "attribute": "{{ request.tenant }}",
    "lazy": "{{ request.lazy }}",
    "object": "{{ request.basket.name }}",
    "closure": "{{ request.closure }}",
    "thread_local": "{{ state.thread_local }}",
    "local_object": "{{ state.local_object.name }}",
    "local_request": "{{ state.local_request.user }}",
    "asgiref": "{{ state.asgiref }}",
    "variable": "{{ state.variable }}",
}
VARY_VALUES = ["", "", "", "request.user", "user.is_staff", "request.COOKIES.currency"]


class RandomSite:
    def __init__(self, site, chance):
        self.site = site
        self.chance = chance
        self.templates = {}
        self.fragments = []
        self.fragment_runs = 0
        self.links = []  # the pages that are one-time links
        self.add_middleware()
        self.add_templates()
        for number in range(PAGES):
            self.add_page(number)

    def add_middleware(self):
        ways = self.chance.sample(sorted(WRITES), 4)
        # So that the parts of a site have to do with each other.
        others = self.chance.sample(sorted(PERSONAL.keys() - WRITES.keys()), 4)
        self.personal = {name: PERSONAL[name] for name in (*ways, *others)}
        loads_early = self.chance.random() < 0.3
        varies = self.chance.random() < 0.2

        def before(request):
            request.id = next(request_ids)
            request_id.set(request.id)
            for way in ways:
                WRITES[way](request, request.headers.get("X-Tenant", ""))
            if loads_early:
                str(request.user)
                request.build_absolute_uri("/")

        def after(request, response):
            if varies:
                patch_vary_headers(response, ["X-Plan"])

        add_layer(self.site, before, after)

    def add_templates(self):
        stock = self.site.settings.TEMPLATES[0]
        own = ["state", "currency", *["notice"] * ("popping_processor" in self.personal)]
        processors = [*stock["OPTIONS"]["context_processors"], *(f"{__name__}.{n}" for n in own)]
        options = {
            "context_processors": processors,
            "loaders": [("django.template.loaders.locmem.Loader", self.templates)],
        }
        self.site.settings.TEMPLATES = [{"BACKEND": stock["BACKEND"], "OPTIONS": options}]

    def parts(self, place, depth=0):
        return "".join(self.part(place, depth) for _ in range(self.chance.randint(1, 2)))

    def part(self, place, depth):
        roll = self.chance.random()
        if roll < 0.35 and depth < 2:
            return self.fragment(depth)
        if roll < 0.5 and depth < 2 and place != "hole":
            return f"{{% nocache %}}{self.parts('hole', depth + 1)}{{% endnocache %}}"
        kinds = self.chance.choice([HARMLESS, OF_THE_URL, self.personal, self.personal])
        name = self.chance.choice(sorted(kinds))
        return f"[{name} in a {place}={kinds[name]}]"

    def fragment(self, depth):
        if self.fragments and not depth and self.chance.random() < 0.3:
            return self.chance.choice(self.fragments)
        body = self.parts("fragment", depth + 1)
        tag = f"cache_flexible 60 600 f{len(self.fragments)} {self.chance.choice(VARY_VALUES)}"
        self.fragments.append(f"{{% {tag} %}}{{{{ state.run }}}}{body}{{% endcache_flexible %}}")
        return self.fragments[-1]

    def add_page(self, number):
        name = f"{number}.html"
        self.templates[name] = "{% load i18n stampede %}{{ own }}" + self.parts("page")
        kind = self.chance.choice(["plain", "decorated", "async", "uncached", "class", "link"])
        kind = "uncached" if number == 0 else kind

        def view(request, own=""):
            if request.method == "POST":
                confide(request)
            return render(request, name, {"own": own})

        async def async_view(request):
            return await sync_to_async(view)(request)

        def link(request):
            is_unspent = Group.objects.filter(name=request.GET.get("code")).delete()[0]
            return view(request, f"[one-time link={bool(is_unspent)}]")

        @method_decorator(cache_flexible(60, 600), name="dispatch")
        class WithSetup(View):
            def setup(self, request):
                super().setup(request)
                self.plan = request.headers.get("X-Plan", "")

            def get(self, request):
                return view(request, f"[setup={self.plan}]")

            post = get

        views = {
            "plain": view,
            "decorated": cache_flexible(60, 600)(view),
            "async": cache_flexible(60, 600)(async_view),
            "uncached": cache_exempt(view),
            "class": WithSetup.as_view(),
            "link": link,
        }
        (self.site.cached if kind == "link" else self.site.route)(views[kind], f"{number}/")
        if kind == "link":
            self.links.append(number)

    def count_run(self):
        self.fragment_runs += 1
        return ""


def confide(request):
    secret = request.POST["secret"]
    if request.POST["where"] == "message":
        messages.info(request, secret)
    elif request.POST["where"] != "nowhere":
        request.session[request.POST["where"]] = secret


def person(site, chance, number):
    """A browser, and the headers that it sends."""
    cookies = {"currency": chance.choice(["EUR", "USD"])} if chance.random() < 0.3 else {}
    browser = site.visitor(f"member{number}" if number < 2 else None, **cookies)
    choices = {
        "X-Tenant": ["a", "a", "b", None],
        "X-Plan": ["gold", None, None, None],
        "HX-Request": ["true", None, None, None],
        "Accept-Language": ["de", "en", "en", "en"],
    }
    headers = {name: chance.choice(values) for name, values in choices.items()}
    return browser, {name: value for name, value in headers.items() if value}


def play(built, seed):
    """What each visit was and what it got, and how many of them were hits."""
    chance = random.Random(seed)
    people = [person(built.site, chance, number) for number in range(7)]
    answers, hits = [], 0
    for step in range(VISITS):
        who, page = chance.randrange(len(people)), chance.randrange(PAGES)
        browser, headers = people[who]
        query = chance.choice([*[""] * 6, "page=2", "utm_source=mail", f"utm_source=ad{step}"])
        if page in built.links:
            query += f"&code={Group.objects.get_or_create(name=f'code{step}')[0].name}"
        url = f"/{page}/?{query}"
        send = partial(browser.request, "get")
        roll = chance.random()
        if roll < 0.06:
            where = chance.choice(["message", "colour", "notice", "nowhere"])
            send = partial(browser.request, "post", data={"secret": f"s{step}", "where": where})
        elif roll < 0.12 and built.is_cached:
            invalidate_url(url, soft=roll < 0.1)
        with capture_refreshes():
            host = "other.example" if chance.random() < 0.1 else "testserver"
            response = send(url, headers={**headers, "X-Forwarded-Host": host})
        assert response.status_code == 200, response.exc_info
        answers.append((f"step {step}, visitor {who}, {url}", response.text))
        hits += "; hit" in response.get("Cache-Status", "")
    return answers, hits


def wrong_parts(got, expected):
    parts = [re.findall(r"\[(.*?)=(.*?)\]", text) for text in (got, expected)]
    return [name for name, _ in set(parts[0]) ^ set(parts[1])] or ["the layout"]


@pytest.fixture(autouse=True)
def no_leftovers():
    yield
    vars(thread_local).clear()


SEEDS = [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 16))]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_answer_is_that_of_the_uncached_site(settings, cache, flavour, seed, monkeypatch):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    settings.USE_X_FORWARDED_HOST = True
    seed = f"{seed} {flavour}"
    built = RandomSite(Site(settings, "middleware", flavour == "async"), random.Random(seed))
    monkeypatch.setitem(STATE, "run", built.count_run)

    built.is_cached = True
    answers, hits = play(built, seed)
    cached_runs, built.fragment_runs = built.fragment_runs, 0
    built.is_cached = False
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    monkeypatch.setitem(STATE, "translated", translated.uncached)
    expected, _ = play(built, seed)

    wrong = [(got, right[1]) for got, right in zip(answers, expected, strict=True) if got != right]
    kinds = Counter(name for got, right in wrong for name in wrong_parts(got[1], right))
    assert not wrong, f"wrong: {sorted(kinds)}\n{wrong[0]}\n{built.templates}"
    saved = hits + built.fragment_runs - cached_runs
    assert saved >= VISITS // 10, "too little came from the cache to show anything"
