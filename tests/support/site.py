"""A stock site to which each test adds its own views. This module is also the URLconf."""

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.template import engines
from django.test import AsyncClient, Client
from django.urls import clear_url_caches, path

from django_stampede import cache_flexible
from tests.support.callers import Loader

MIDDLEWARE = "django_stampede.middleware.FlexibleCacheMiddleware"
urlpatterns = []


def status(response):
    return response["Cache-Status"].removeprefix("stampede; ")


def is_hit(response):
    return status(response).startswith("hit")


def template(source):
    return engines["django"].from_string(source)


def from_template(source):
    return lambda request: HttpResponse(template(source).render({}, request))


class View(Loader):
    """A view that counts its renders. `value` is its text, or a function of the request."""

    def __call__(self, request):
        result = super().__call__(request)
        return HttpResponse(result) if isinstance(result, str) else result

    @property
    def requests(self):
        return [request for (request,) in self.calls]


class Visitor:
    """A browser, over WSGI or ASGI."""

    def __init__(self, is_async, cookies):
        self.client = (AsyncClient if is_async else Client)(raise_request_exception=False)
        self.client.cookies.load(cookies)
        self._is_async = is_async

    def request(self, method, url="/page/", **kwargs):
        send = getattr(self.client, method)

        async def asend():
            return await send(url, **kwargs)

        return async_to_sync(asend)() if self._is_async else send(url, **kwargs)

    def get(self, url="/page/", secure=False, **headers):
        return self.request("get", url, secure=secure, headers=headers)


class Site:
    def __init__(self, settings, through, is_async):
        self.settings, self.through, self.is_async = settings, through, is_async
        urlpatterns.clear()
        if through == "middleware":
            settings.MIDDLEWARE = [*settings.MIDDLEWARE, MIDDLEWARE]

    def route(self, view, at="page/"):
        urlpatterns.append(path(at, view))
        clear_url_caches()

    def cached(self, view, at="page/", **options):
        self.route(
            cache_flexible(60, 600, **options)(view) if self.through == "decorator" else view, at
        )

    def page(self, value="page", held=False, at="page/", **options):
        view = View(value, held)
        self.cached(lambda request: view(request), at, **options)
        return view

    def outer(self, middleware, index=None):
        stack = list(self.settings.MIDDLEWARE)
        last = len(stack) - (self.through == "middleware")
        stack.insert(
            last if index is None else index, f"{middleware.__module__}.{middleware.__name__}"
        )
        self.settings.MIDDLEWARE = stack

    def visitor(self, name=None, **cookies):
        visitor = Visitor(self.is_async, cookies)
        if name:
            visitor.client.force_login(User.objects.get_or_create(username=name)[0])
        return visitor

    def get(self, url="/page/", **headers):
        """As a new anonymous visitor."""
        return self.visitor().get(url, **headers)
