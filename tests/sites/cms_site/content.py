"""A home page and three sections of four pages each, and what an editor does to them."""

from cms.api import add_plugin, create_page
from cms.models import Page, PageContent
from django.contrib.auth.models import User
from django.db import transaction
from django.test import Client
from django.urls import reverse
from djangocms_text.models import Text
from djangocms_versioning.models import Version

SECTIONS = "Birds", "Fish", "Trees"


def _editor():
    return User.objects.get(username="editor")


def _version_of(page):
    content = PageContent.admin_manager.filter(page=page).latest("pk")
    return Version.objects.get_for_content(content)


def _add_page(title, parent=None):
    given = {"parent": parent, "in_navigation": True, "created_by": _editor()}
    page = create_page(title, "page.html", "en", **given)
    version = _version_of(page)
    placeholder = version.content.rescan_placeholders()["content"]
    add_plugin(placeholder, "TextPlugin", "en", body=f"<p>All about {title}.</p>")
    version.publish(_editor())
    return page


def create():
    """Gives the URLs of the pages."""
    User.objects.create_superuser("editor")
    User.objects.create_user("member")
    with transaction.atomic():
        _add_page("Home").set_as_homepage()
    for name in SECTIONS:
        section = _add_page(name)
        for number in range(1, 5):
            _add_page(f"{name} {number}", section)
    return [page.get_absolute_url("en") for page in Page.objects.all()]


def _page(slug):
    return Page.objects.get(urls__slug=slug)


def _post_in_admin(view, page, fields):
    client = Client()
    client.force_login(_editor())
    response = client.post(reverse(f"admin:cms_page_{view}", args=[page.pk]), fields)
    assert response.status_code in (200, 302), response.text


def publish():
    draft = _version_of(_page("birds-1")).copy(_editor())
    draft.content.title = "Sparrows"
    draft.content.save()
    draft.publish(_editor())


def change_a_plugin():
    draft = _version_of(_page("fish-1")).copy(_editor())
    text = Text.objects.get(placeholder__in=draft.content.get_placeholders())
    text.body = "<p>Mind the pike.</p>"
    text.save()
    draft.publish(_editor())


def move():
    _post_in_admin("move_page", _page("trees-1"), {"target": _page("birds").pk, "position": 0})


def restrict():
    _post_in_admin("advanced", _page("fish-2"), {"login_required": "on", "xframe_options": 0})


def unpublish():
    _version_of(_page("trees-2")).unpublish(_editor())
