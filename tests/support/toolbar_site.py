"""Serves a cached page under the debug toolbar, and prints what our panel shows of it."""

import asyncio
import json
import re
import tempfile

import django
from django.conf import settings
from django.core.management import call_command
from django.http import HttpResponse
from django.shortcuts import render
from django.test import AsyncClient, Client, modify_settings, override_settings
from django.urls import path

from tests import settings as usual

PAGE = "<html><body>\n{{ user }}\n{% nocache %}{{ user }}{% endnocache %}</body></html>"
SHOW = {"SHOW_TOOLBAR_CALLBACK": lambda request: True}  # also for the panel's own request
MIDDLEWARE = "django_stampede.middleware.FlexibleCacheMiddleware"
urlpatterns, visitors, paid = [], [], []


def view(request):
    visitors.append("POST" if request.method == "POST" else request.user.get_username())
    return render(request, "page.html", {"unused": request.COOKIES.get("<cookie>")})


def pay(request, token=""):
    paid.append(request.path)
    return HttpResponse("<body></body>", headers={"Cache-Control": "no-store"})


def opened(response, client):
    request_id = re.search(r'data-(?:request|store)-id="(\w+)"', response.text)[1]
    query = {"request_id": request_id, "store_id": request_id, "panel_id": "StampedePanel"}
    return client.get("/__debug__/render_panel/", query).json()["content"]


def main():
    from debug_toolbar.toolbar import debug_toolbar_urls
    from django.contrib.auth.models import User

    from django_stampede import cache_exempt, cache_flexible

    call_command("migrate", run_syncdb=True, verbosity=0)
    urlpatterns.extend([path("", cache_flexible(60, tags="<tag>")(view)), *debug_toolbar_urls()])
    guest, ann = Client(), Client()
    ann.force_login(User.objects.create(username="ann"))
    guest.get("/")
    seen = {"opened": opened(guest.get("/"), ann)}
    with override_settings(DEBUG_TOOLBAR_CONFIG={**SHOW, "RENDER_PANELS": True}):
        seen |= {"sync": Client().get("/").text, "async": asyncio.run(AsyncClient().get("/")).text}
        urlpatterns.extend([path("pay/", pay), path("in/<token>/", cache_flexible(60)(pay))])
        for url in ("/pay/", "/in/a1b2c3d4e5f6g7/"):
            seen[url] = Client().get(url).text
        with modify_settings(MIDDLEWARE={"append": MIDDLEWARE}):
            urlpatterns.append(path("exempt/", cache_exempt(pay)))
            Client().get("/exempt/")
            with override_settings(STAMPEDE_PAGES={"EXCLUDE_PATHS": ["pay"]}):
                Client().get("/pay/")
    seen["post"] = opened(guest.post("/"), guest)
    print(json.dumps({**seen, "visitors": visitors, "paid": paid}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/page.html", "w") as file:
            file.write("{% load stampede %}" + PAGE)
        settings.configure(
            **{name: value for name, value in vars(usual).items() if name.isupper()}
            | {
                "DEBUG": True,
                "ROOT_URLCONF": __name__,
                "INSTALLED_APPS": [*usual.INSTALLED_APPS[:-1], "debug_toolbar"],
                "MIDDLEWARE": ["debug_toolbar.middleware.DebugToolbarMiddleware"]
                + [name for name in usual.MIDDLEWARE if "gzip" not in name],
                "TEMPLATES": [{**usual.TEMPLATES[0], "DIRS": [folder]}],
                "DATABASES": {"default": {**usual.DATABASES["default"], "NAME": f"{folder}/db"}},
                "DEBUG_TOOLBAR_PANELS": ["django_stampede.contrib.toolbar.StampedePanel"],
                "DEBUG_TOOLBAR_CONFIG": SHOW,
            }
        )
        django.setup()
        main()
