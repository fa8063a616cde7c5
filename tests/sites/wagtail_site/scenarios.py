"""Run by tests/sites/test_sites.py."""

import re
from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from wagtail.contrib.forms.models import FormSubmission
from wagtail.models import Page, PageViewRestriction

from django_stampede.testing import capture_refreshes
from tests.sites import explained, recipe
from tests.sites.harness import Visitor, is_hit, opened, token_in, warm
from tests.sites.wagtail_site import content
from tests.support.explaining import report


@pytest.fixture(scope="session")
def urls(database):
    return opened(content.create())


def logged_in(name):
    return Visitor(User.objects.get(username=name))


def with_a_basket():
    session = (visitor := Visitor()).client.session
    session["basket"] = ["seeds"]
    session.save()
    return visitor


VISITORS = {
    "anonymous": lambda: Visitor(before_each_page=Visitor.forget_cookies),
    "logged in": lambda: logged_in("reader"),
    "with a basket": with_a_basket,
    "with a message": lambda: Visitor(before_each_page=Visitor.leave_message),
    "editor": lambda: logged_in("editor"),
}
# Queries per page with by_hand/wagtail.md. The learned holes are measured against these.
BY_HAND = {"anonymous": 0, "logged in": 4, "with a basket": 1, "with a message": 0, "editor": 9}


def test_each_visitor_gets_hits_that_equal_her_uncached_pages(urls, cold):
    warm(urls)
    tallies = {name: make().tour(urls) for name, make in VISITORS.items()}
    print("", *(f"Wagtail, {name}: {tally}" for name, tally in tallies.items()), sep="\n")
    for name, tally in tallies.items():
        assert (tally.differences, tally.misses) == ({}, {}), name
        assert tally.queries_per_page == pytest.approx(BY_HAND[name], abs=0.3), name


def test_an_editors_misses_fill_the_cache_with_nothing_of_hers(urls, cold):
    warm([urls[2]])  # for the thumbnail
    logged_in("editor").client.get(urls[2])  # the user bar makes a profile the first time
    with capture_refreshes(execute=True):
        assert logged_in("editor").tour(urls[8:16]).differences == {}
    tally = Visitor().tour(urls[8:16])
    assert (tally.differences, tally.misses) == ({}, {})


def test_only_an_editor_gets_the_user_bar_and_it_is_for_the_page_shown(urls, cold):
    warm(urls[:3])
    for url in urls[:3]:
        response = logged_in("editor").client.get(url)
        page = Page.objects.get(url_path=f"/plot{url}")
        assert is_hit(response) and f"/admin/pages/{page.pk}/edit/" in response.text
        assert "/admin/" not in logged_in("reader").client.get(url).text


def test_the_form_can_be_sent_from_a_hit(urls, cold):
    warm(["/contact/"])
    client = Visitor().client
    page = client.get("/contact/")
    assert is_hit(page)
    answer = client.post("/contact/", {"question": "Why?", "csrfmiddlewaretoken": token_in(page)})
    assert "Thank you." in answer.text
    assert FormSubmission.objects.get().form_data == {"question": "Why?"}


def test_a_private_page_is_not_shared(urls, cold):
    page = Page.objects.get(slug="roots-2")
    restriction = PageViewRestriction.objects.create(page=page, restriction_type="login")
    try:
        with capture_refreshes(execute=True):
            assert logged_in("reader").client.get(page.url).status_code == 200
        assert Visitor().client.get(page.url).status_code == 302
        assert logged_in("reader").tour([page.url]).differences == {}
    finally:
        restriction.delete()


def test_without_the_recipes_holes_explain_cache_names_their_lines(urls, cold, settings, tmp_path):
    pages = urls[0], "/contact/"
    warm(pages)
    assert {page["verdict"] for page in report(*pages, "--user=editor")["pages"]} == {"shared"}
    name = "includes/visitor.html"
    source = dict(recipe.pieces("wagtail.md"))[f"templates/{name}"]
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text(re.sub(r"{% (end)?nocache.*?%}", "", source))
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    settings.STAMPEDE_PAGES = {"LEARN_HOLES": False}
    found, lines = report(*pages), enumerate(source.splitlines(), 1)
    personal = {n for n, line in lines if re.search("{% wagtailuserbar|user.is_|in messages", line)}
    assert explained.lines_to_wrap(found) == {name: personal} and len(personal) == 3


def test_verify_cache_finds_hits_and_no_difference(urls, cold):
    warm(urls[:12])
    pages = (f"http://testserver{url}" for url in urls[:12])
    call_command("verify_cache", *pages, user=["reader", "editor"], stdout=(out := StringIO()))
    print(out.getvalue())
    rows = [line.split() for line in out.getvalue().splitlines()[1:4]]
    assert [(row[2], row[5]) for row in rows] == [("12", "0")] * 3
    assert "UNSTABLE" not in out.getvalue()
