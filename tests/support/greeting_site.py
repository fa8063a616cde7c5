"""A page with a greeting and a form, to run under real web servers."""

import json
import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path
from django_redis import get_redis_connection

from django_stampede import get_cache
from tests import settings as stock

PAGE = "Hello {{ user.username|default:'guest' }}. <form>{% csrf_token %}</form>"
LOADER = "django.template.loaders.locmem.Loader", {"page.html": PAGE}
ENGINE = stock.TEMPLATES[0]

settings.configure(
    **{name: getattr(stock, name) for name in dir(stock) if name.isupper()}
    | {
        "ROOT_URLCONF": __name__,
        "CACHES": {"default": json.loads(os.environ["CACHE"])},
        "MIDDLEWARE": [*stock.MIDDLEWARE, "django_stampede.middleware.FlexibleCacheMiddleware"],
        "SESSION_ENGINE": "django.contrib.sessions.backends.signed_cookies",
        "AUTHENTICATION_BACKENDS": [f"{__name__}.Anybody"],
        "TEMPLATES": [
            {"BACKEND": ENGINE["BACKEND"], "OPTIONS": {**ENGINE["OPTIONS"], "loaders": [LOADER]}}
        ],
    }
)
wsgi, asgi = get_wsgi_application(), get_asgi_application()


class Anybody:
    """Users that need no database."""

    def get_user(self, pk):
        from django.contrib.auth.models import User

        return User(pk=pk, username=f"member{pk}")


def log_in(request, pk):
    request.session["_auth_user_id"] = pk
    request.session["_auth_user_backend"] = settings.AUTHENTICATION_BACKENDS[0]
    request.session["_auth_user_hash"] = Anybody().get_user(pk).get_session_auth_hash()
    return HttpResponse()


def page(request):
    if request.method == "GET":
        get_redis_connection().incr(get_cache().make_key("runs"))  # past the backend's watch
    return render(request, "page.html")


urlpatterns = [path("", page), path("in/<int:pk>/", log_in)]
