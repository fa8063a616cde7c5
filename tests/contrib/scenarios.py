"""Run by test_admin.py, in a process that has the admin installed."""

import io
import re

from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission, User
from django.core.cache import cache
from django.core.management import call_command
from django.test import Client, TestCase, override_settings

from django_stampede.testing import EmptyCacheMixin, assert_cache_status
from django_stampede.tracking.schema import current_schema
from testproject.servers import free_port

PAGE = "/admin/django_stampede/cache/"


def caches_with(**changes):
    return override_settings(CACHES={"default": {**settings.CACHES["default"], **changes}})


def text_of(response):
    return " ".join(re.sub(r"<[^>]*>", " ", response.text).split())


class PageTests(EmptyCacheMixin, TestCase):
    def log_in(self, *codenames, is_staff=True):
        user = User.objects.create(username=f"user{User.objects.count()}", is_staff=is_staff)
        user.user_permissions.set(Permission.objects.get(codename=name) for name in codenames)
        self.client.force_login(user)
        return user

    def test_who_may_do_what(self):
        expected = {
            (): (False, 403, False, False, 403),
            ("view_cache",): (True, 200, True, False, 403),
            ("purge_cache",): (True, 200, False, True, 302),
        }
        for codenames, outcome in expected.items():
            self.log_in(*codenames)
            cache.set("key", 1)
            is_listed, page = PAGE in self.client.get("/admin/").text, self.client.get(PAGE)
            shows = "Hit rate" in page.text, 'name="urls"' in page.text
            posted = self.client.post(PAGE, {"keys": "key"}).status_code
            assert (is_listed, page.status_code, *shows, posted) == outcome
            assert cache.has_key("key") == (posted == 403)

    def test_it_lists_each_views_learned_holes(self):
        self.log_in("view_cache")
        assert "Learned holes" not in self.client.get(PAGE).text
        self.client.get("/greeting/")
        assert "greeting greeting.html, line 1" in text_of(self.client.get(PAGE))

    def test_it_needs_staff_and_a_csrf_token(self):
        cache.set("key", 1)
        self.log_in("view_cache", "purge_cache", is_staff=False)
        assert self.client.post(PAGE, {"keys": "key"}).url.startswith("/admin/login/")
        strict = Client(enforce_csrf_checks=True)
        strict.force_login(self.log_in("purge_cache"))
        with self.modify_settings(
            MIDDLEWARE={"remove": "django.middleware.csrf.CsrfViewMiddleware"}
        ):
            assert strict.post(PAGE, {"keys": "key"}).status_code == 403
        assert cache.get("key") == 1

    def test_the_statistics(self):
        for url in ["/groups/"] * 4 + ["/private/"]:
            Client().get(url)
        Group.objects.create(name="new")
        Client().get("/groups/")
        self.log_in("view_cache")
        page = self.client.get(PAGE)
        assert "groups 60%" in text_of(page) and "auth_group 1" in text_of(page)
        assert "&lt;script&gt;alert(1)" in page.text and "<script>alert" not in page.text
        assert 'class="hit" x=' in page.text
        assert "private Its response has Cache-Control: private. Remove that." in text_of(page)
        assert "uri-miss The page was not stored yet" in text_of(page) and "{name" not in page.text
        self.client.get("/operations/")
        assert "admin:" not in self.client.get(PAGE).text and "operations:" not in page.text
        assert "Nothing was counted" in self.client.get(PAGE, {"kind": "fragments"}).text
        odd = self.client.get(PAGE, dict.fromkeys(["kind", "period", "cache"], "<odd>"))
        assert "groups 60%" in text_of(odd) and "<odd>" not in odd.text

    def test_the_chart_in_a_language_with_decimal_commas(self):
        Client().get("/groups/")
        self.log_in("view_cache")
        page = self.client.get(PAGE, headers={"Accept-Language": "de"})
        places = re.findall(r' (?:x|y|width|height)="([^"]*)"', page.text)
        assert places and "," not in "".join(places)

    def test_it_is_never_cached(self):
        self.log_in("view_cache")
        page = self.client.get(PAGE)
        assert "no-store" in page["Cache-Control"]
        assert_cache_status(page, "bypass")

    def test_a_purge_is_done_told_and_logged(self):
        Client().get("/groups/")
        cache.put("tagged", 1, 60, tags="<b>")
        user = self.log_in("purge_cache")
        page = self.client.post(PAGE, {"urls": " /groups/\r\n\r\n", "tags": "<b>"}, follow=True)
        assert "Purged the tag &#x27;&lt;b&gt;&#x27;" in page.text
        assert "values and fragments in it stay" in page.text
        assert_cache_status(Client().get("/groups/"), "stored")
        assert cache.get("tagged") is None
        entry = LogEntry.objects.get(user=user)
        assert "/groups/" in entry.change_message and "<b>" in entry.change_message
        assert "2 purges" in self.client.get("/admin/").text

    def test_bad_input_purges_nothing(self):
        cache.set("key", 1)
        self.log_in("purge_cache")
        for data, problem in [
            ({"keys": "key", "urls": "<i>news"}, "&lt;i&gt;news&#x27; is neither a URL"),
            ({"keys": "key\n" * 201}, "At most 200"),
            ({"soft": "on"}, "Name a URL"),
        ]:
            assert problem in self.client.post(PAGE, data).text
        assert (cache.get("key"), LogEntry.objects.count()) == (1, 0)

    def test_with_statistics_off(self):
        self.log_in("view_cache", "purge_cache")
        with caches_with(STAMPEDE={"STATS": False}):
            assert "Statistics are off" in self.client.get(PAGE).text
            assert self.client.post(PAGE, {"pages": "on"}).status_code == 302

    def test_with_redis_away(self):
        self.log_in("view_cache", "purge_cache")
        with caches_with(LOCATION=f"redis://127.0.0.1:{free_port()}"), self.assertLogs():
            page = self.client.post(PAGE, {"tags": "typed"})
        assert "cannot be read" in page.text and "Could not purge the tag" in page.text
        assert "typed</textarea>" in page.text and not LogEntry.objects.exists()

    def test_another_cache_can_be_chosen(self):
        other = {
            "BACKEND": "django_stampede.locmem.LocMemStampedeCache",
            "STAMPEDE": {"STATS": True},
        }
        self.log_in("view_cache", "purge_cache")
        with override_settings(CACHES={**settings.CACHES, "other": other}):
            cache.remember("key", 60, int)
            assert "Values 0% 0 0 1" in text_of(self.client.get(PAGE))
            assert "Values 0%" not in text_of(self.client.get(PAGE, {"cache": "other"}))
            page = self.client.post(PAGE, {"keys": "key", "cache": "other"}, follow=True)
            assert "Did not find" in page.text and cache.has_key("key")

    def test_on_another_admin_site(self):
        self.log_in("view_cache")
        url = "/operations/django_stampede/cache/"
        assert url in self.client.get("/operations/").text
        page = self.client.get(url)
        assert "Hit rate" in page.text and 'href="/admin/' not in page.text

    def test_tracking_does_not_take_its_model_for_a_view(self):
        assert current_schema().unmanaged == set()

    def test_commands_that_look_at_every_model(self):
        out = io.StringIO()
        call_command("makemigrations", check=True, dry_run=True, stdout=out)
        call_command("migrate", check_unapplied=True, stdout=out)
        call_command("check", fail_level="WARNING", stdout=out)
        call_command("dumpdata", stdout=out)
        call_command("dumpdata", all=True, stdout=out)
        call_command("remove_stale_contenttypes", interactive=False, stdout=out)
        call_command("flush", interactive=False, stdout=out)
        assert Permission.objects.filter(content_type__app_label="django_stampede").count() == 2
