"""Pages with no {% nocache %}, each with an uncached twin to compare with."""

import copy

from django.contrib import messages
from django.contrib.messages.storage import default_storage
from django.http import HttpResponse
from django.shortcuts import render

from django_stampede.testing import capture_refreshes
from tests.support import personal_tags
from tests.support.holes import TOKENS, install
from tests.support.site import is_hit, status

CARD = "[{{ n }} {{ who }} {{ request.user }} {{ user }} {{ unread }}]"


def is_reference(request):
    return dict.__contains__(request.META, "HTTP_X_REFERENCE")  # past the watch


def is_given_up(response):
    return status(response) == "fwd=bypass; detail=hole"


def confide(request):
    request.session["secret"] = request.POST["secret"]
    messages.info(request, request.POST["secret"])
    return HttpResponse()


def set_up(site, sources, processors=()):
    """`processors` are names in personal_tags.py."""
    settings = site.settings
    settings.STAMPEDE_PAGES = {"BYPASS_IF": [f"{__name__}.is_reference"]}
    paths = [f"{personal_tags.__name__}.{name}" for name in processors]
    install(settings, {"card.html": CARD, **sources}, processors=paths)
    settings.TEMPLATES[0]["OPTIONS"]["builtins"].append(personal_tags.__name__)
    settings.TEMPLATES = list(settings.TEMPLATES)
    site.route(confide, "confide/")


def serve(site, source, context=dict, others=None, processors=()):
    """At /page/. Gives the requests that the view gets, apart from the uncached twin's."""
    set_up(site, {"page.html": source, **(others or {})}, processors)
    requests = []

    def view(request):
        if not is_reference(request):
            requests.append(request)
        return render(request, "page.html", context())

    site.cached(view)
    return requests


class Person:
    """A visitor. Each page must equal the uncached one, and have the same effects."""

    def __init__(self, site, name, is_member=True, **cookies):
        self.site = site
        self.name = name
        self.browser = site.visitor(name if is_member else None, **cookies)

    def confide(self, secret):
        self.browser.request("post", "/confide/", data={"secret": secret})

    def get(self, url="/page/"):
        twin = self.site.visitor()
        twin.client.cookies = copy.deepcopy(self.browser.client.cookies)
        personal_tags.rung.clear()
        expected = twin.get(url, x_visitor=self.name, x_reference="1")
        expected_rings = personal_tags.rung.copy()
        personal_tags.rung.clear()
        with capture_refreshes():
            response = self.browser.get(url, x_visitor=self.name)
        assert response.status_code == expected.status_code == 200, response.exc_info
        texts = [TOKENS.sub("token", each.text) for each in (response, expected)]
        assert texts[0] == texts[1], (status(response), *texts)
        assert _state_of(self.browser, response) == _state_of(twin, expected)
        rings = [name for name in personal_tags.rung if name]
        # What cannot be undone may be repeated, but only where a hit is given up.
        assert rings == expected_rings or (is_given_up(response) and rings > expected_rings)
        return response

    def hits(self, visits=3, url="/page/"):
        return [is_hit(self.get(url)) for _ in range(visits)]


def _state_of(browser, response):
    """The session, and the messages that are left for the next page."""
    request = getattr(response, "wsgi_request", None) or response.asgi_request
    following = copy.copy(request)
    following.COOKIES = {name: each.value for name, each in browser.client.cookies.items()}
    return dict(request.session), list(map(str, default_storage(following)))
