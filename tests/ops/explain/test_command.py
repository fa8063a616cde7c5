"""The command's input and output."""

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.http import HttpResponse

from tests.support.explaining import line_of, printed, report


def reads_cookies(request, name):
    return HttpResponse([request.COOKIES.get(each) for each in name.split("-")])


def test_many_pages_are_grouped_by_cause_with_most_pages_first(site, tmp_path):
    site.cached(reads_cookies, "<name>/")
    (tmp_path / "urls").write_text("/b/\n/c-b/\n/c-b/\n")
    arguments = "/a-b-c/", f"--urls-file={tmp_path / 'urls'}"
    found = [each for each in report(*arguments)["causes"] if each["effect"] != "note"]
    assert [(each["name"], each["pages"]) for each in found] == [("b", 3), ("c", 2), ("a", 1)]
    text = printed(*arguments)
    assert text.startswith("partly shared  http://testserver/a-b-c/\n")
    assert "\nNOT FOR ALL: It reads the cookie 'c'" in text
    assert "\n  2 pages, such as http://testserver/a-b-c/\n" in text
    assert f"\n    {line_of(reads_cookies, 'COOKIES')} in " in text
    assert text.endswith("\n3 pages: 3 partly shared.\n")


@pytest.mark.parametrize("through", ["decorator"])
def test_a_sites_text_stays_text(site):
    site.cached(reads_cookies, "<name>/", tags=lambda request, name: name)
    text = printed("/%1B[2J%0Aforged/")
    assert "\x1b" not in text and "\nforged" not in text and text.count(r"\x1b[2J\nforged") >= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the pages"),
        (["page"], "is not a URL"),
        (["/page/", "--user=nobody"], "There is no user 'nobody'"),
        (["/page/", "--user=gone"], "Is the account inactive"),
    ],
)
def test_bad_input_is_refused(site, arguments, message):
    User.objects.create(username="gone", is_active=False)
    with pytest.raises(CommandError, match=message):
        printed(*arguments)


def test_a_failure_does_not_end_the_run(site, capsys):
    def failing(request):
        raise KeyError("size")

    site.cached(failing, "failing/")
    site.page()
    with pytest.raises(CommandError, match="2 failed"):
        call_command("explain_cache", "/failing/", "http://elsewhere.test/", "/page/")
    first, second, third, *_ = capsys.readouterr().out.splitlines()
    assert first.endswith(f"KeyError at {line_of(failing, 'raise')}: 'size'")
    assert "not in ALLOWED_HOSTS" in second and third.startswith("shared")


def test_a_path_gets_an_allowed_host_and_changes_no_urls_scheme(site):
    site.page()
    urls = [page["url"] for page in report("/page/?a=1", "https://testserver/page/")["pages"]]
    assert urls == ["https://testserver/page/?a=1", "https://testserver/page/"]


def test_a_guests_page_does_not_pass_for_a_users(site, settings, capsys):
    User.objects.create(username="ann")
    settings.MIDDLEWARE = settings.MIDDLEWARE[-1:]
    site.page()
    with pytest.raises(CommandError, match="1 failed"):
        call_command("explain_cache", "/page/", "--user=ann")
    assert "The user was not logged in" in capsys.readouterr().out
