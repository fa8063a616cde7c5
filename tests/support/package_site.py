"""Serves pages that use one package's tags, and prints which of them members get as hits.

It is a process of its own, because these packages patch Django as they start.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import django
from django import forms
from django.conf import settings
from django.core.management import call_command
from django.shortcuts import render
from django.urls import include, path

from tests import settings as usual

GREETING = "{% if user.is_authenticated %}Hello {{ user }}{% else %}Log in{% endif %}"
SEKIZAI = "{% load sekizai_tags %}{% render_block 'js' %}"
SCRIPT = "{% addtoblock 'js' %}<script>@</script>{% endaddtoblock %}"
BOX = "{% load component_tags %}{% component 'box' title='T' %}@{% endcomponent %}"
PAGES = {
    "allauth": {
        "greeting": """{% load account %}{% if user.is_authenticated %}{% user_display user %}
            <a href="{% url 'account_logout' %}">{% endif %}""",
        "element": "{% load allauth %}{% element h1 %}Hi{% endelement %}" + GREETING,
        "in an element": "{% load allauth %}{% element h1 %}{{ user }}{% endelement %}",
        "layout": "{% extends 'allauth/layouts/base.html' %}{% block content %}Hi{% endblock %}",
        "providers": "{% load socialaccount %}{% get_providers as all %}{{ all }}" + GREETING,
    },
    "crispy": {
        "filter": "{% load crispy_forms_tags %}{% csrf_token %}{{ form|crispy }}" + GREETING,
        "tag": "{% load crispy_forms_tags %}{% crispy form %}" + GREETING,
        "for members": "{% load crispy_forms_tags %}{% if user.pk %}{% crispy form %}{% endif %}",
    },
    "sekizai": {
        "beside": SEKIZAI + SCRIPT + GREETING,
        "for members": SEKIZAI + "{% if user.pk %}" + SCRIPT + "{% endif %}",
        "in a block": SEKIZAI + SCRIPT.replace("@", "{{ user }}"),
    },
    "components": {
        "beside": BOX + GREETING,
        "in a slot": BOX.replace("@", GREETING),
        "in a component": "{% load component_tags %}{% component 'greeting' / %}",
        "for members": "{% if user.pk %}" + BOX + "{% endif %}",
        "in a written hole": "{% load stampede %}{% nocache %}" + BOX + "{% endnocache %}",
        "with assets": "{% load component_tags %}<head>{% component_css_dependencies %}</head>"
        "{% if user.pk %}{% component 'styled' / %}{% endif %}",
    },
    "cotton": {
        "beside": '<c-box title="T">text</c-box>' + GREETING,
        "in a slot": f'<c-box title="T">{GREETING}</c-box>',
        "in a component": "<c-greeting />",
        "as an attribute": '<c-box :title="user">text</c-box>',
        "for members": '{% if user.pk %}<c-box title="T">text</c-box>{% endif %}',
        "in a named slot": '<c-box><c-slot name="title">{{ user }}</c-slot></c-box>',
    },
    "toolbar": {"greeting": "<body>{% csrf_token %}" + GREETING + "</body>"},
}
OTHER_TEMPLATES = {
    "cotton/box.html": "<div>{{ title }} {{ slot }}</div>",
    "cotton/greeting.html": GREETING,
}
APPS = {
    "allauth": ["allauth", "allauth.account", "allauth.socialaccount"],
    "crispy": ["crispy_forms", "crispy_bootstrap5"],
    "sekizai": ["sekizai"],
    "components": ["django_components"],
    "cotton": ["django_cotton"],
    "toolbar": ["django.contrib.staticfiles", "debug_toolbar"],
}
MIDDLEWARE = {
    "allauth": ["allauth.account.middleware.AccountMiddleware"],
    "toolbar": ["debug_toolbar.middleware.DebugToolbarMiddleware"],
}
# What differs between any two renders: the toolbar, and the ids that django-components draws.
RANDOM = re.compile(r"<link [^>]*debug_toolbar.*(?=</body>)|data-djc-id-\w+", re.DOTALL)


class Contact(forms.Form):
    email = forms.EmailField()


def without_random_parts(get_response):
    def middleware(request):
        response = get_response(request)
        response.content = RANDOM.sub("", response.text)
        return response

    return middleware


def configure(package, folder):
    engine = {**usual.TEMPLATES[0], "DIRS": [folder]}
    if package == "sekizai":
        engine["OPTIONS"]["context_processors"].append("sekizai.context_processors.sekizai")
    middleware = [f"{__name__}.without_random_parts", *usual.MIDDLEWARE]
    settings.configure(
        **{name: value for name, value in vars(usual).items() if name.isupper()}
        | {
            "INSTALLED_APPS": [*usual.INSTALLED_APPS[:-1], *APPS[package]],
            "MIDDLEWARE": middleware + MIDDLEWARE.get(package, []),
            "TEMPLATES": [engine],
            "BASE_DIR": folder,
            "SESSION_ENGINE": "django.contrib.sessions.backends.signed_cookies",
            "STAMPEDE_PAGES": {"BYPASS_IF": ["tests.support.learning.is_reference"]},
            "CRISPY_TEMPLATE_PACK": "bootstrap5",
            "CRISPY_ALLOWED_TEMPLATE_PACKS": ["bootstrap5"],
            "DEBUG": package == "toolbar",
            "DEBUG_TOOLBAR_CONFIG": {"SHOW_TOOLBAR_CALLBACK": lambda request: True},
        }
    )
    django.setup()
    call_command("migrate", verbosity=0)


def register_components():
    from django_components import Component, register

    @register("box")
    class Box(Component):
        template = "{% load component_tags %}<div>{{ title }}{% slot 'body' default / %}</div>"

        def get_template_data(self, args, kwargs, slots, context):
            return kwargs

    @register("greeting")
    class Greeting(Component):
        template = GREETING

    @register("styled")
    class Styled(Component):
        template = "<p>styled</p>"
        css = "p { color: red }"


def main(package, folder):
    for name, source in (PAGES[package] | OTHER_TEMPLATES).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source)
    configure(package, folder)
    from tests.support.learning import Person, confide
    from tests.support.site import Site, urlpatterns

    site = Site(settings, "middleware", is_async=False)
    site.route(confide, "confide/")
    if package == "allauth":
        urlpatterns.append(path("accounts/", include("allauth.urls")))
    if package == "toolbar":
        urlpatterns.append(path("__debug__/", include("debug_toolbar.urls")))
    if package == "components":
        urlpatterns.append(path("", include("django_components.urls")))
        register_components()

    def view_of(name):
        return lambda request: render(request, name, {"form": Contact()})

    guest, ann, bob = Person(site, "guest", False), Person(site, "ann"), Person(site, "bob")
    shared = {}
    for number, name in enumerate(PAGES[package]):
        site.route(view_of(name), f"{number}/")
        ann.confide("a message")
        for person in (guest, ann, bob, guest, ann):
            person.hits(2, f"/{number}/")
        shared[name] = all(bob.hits(2, f"/{number}/"))
    print(json.dumps(shared))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
