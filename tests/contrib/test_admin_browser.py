"""The admin page, in headless Chromium. STAMPEDE_SCREENSHOTS names a folder for pictures of it."""

import os
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from testproject.lab.burst import request
from testproject.servers import ROOT, web_server

pytestmark = pytest.mark.slow
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 360)}
WSGI = "django.core.wsgi:get_wsgi_application()"


@pytest.fixture
def page(site_env):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium for this test."
    visits = [sys.executable, "-m", "tests.contrib.traffic"]
    subprocess.run(visits, env=os.environ | site_env, cwd=ROOT, check=True)
    with web_server("gunicorn", WSGI, "--threads=8", env=site_env) as site, sync_playwright() as p:
        browser = p.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(base_url=f"http://127.0.0.1:{site.port}")
        hosts, problems = set(), []
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        # A breach of the Content-Security-Policy, or a missing file, is reported here.
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.goto("/admin/")
        page.get_by_label("Username").fill("ada")
        page.get_by_label("Password").fill("secret")
        page.get_by_role("button", name="Log in").click()
        yield page
        browser.close()
        assert (hosts, problems) == ({f"127.0.0.1:{site.port}"}, [])


def photograph(page, name):
    if folder := os.environ.get("STAMPEDE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/admin-{name}.png", full_page=True)


def test_reading_the_statistics_and_purging(page):
    page.get_by_role("link", name="Cache", exact=True).click()
    expect(page.locator("#views")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator("#views")).to_contain_text("Its response has Cache-Control: private.")
    expect(page.locator("#views")).not_to_contain_text("admin:")
    expect(page.locator("#tables")).to_contain_text("auth_group")
    assert page.locator(".shares g").count() >= 40
    text_colours = set()
    for name, (scheme, width) in LOOKS.items():
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        photograph(page, name)
        assert page.locator("html").evaluate("html => html.scrollWidth") <= width
        label = page.locator(".times text").last
        box = label.bounding_box()
        assert box["height"] >= 12 and box["x"] + box["width"] <= width
        text_colours.add(label.evaluate("text => getComputedStyle(text).fill"))
    assert len(text_colours) == 2

    page.get_by_role("link", name="6 hours").click()
    expect(page.locator("#content")).to_contain_text("A bar is 10 minutes")

    def status():
        return request(urlsplit(page.url).port, "/groups/").headers["Cache-Status"]

    status()
    assert "hit" in status()
    page.get_by_label("URLs").fill("groups")
    page.get_by_role("button", name="Purge").click()
    expect(page.locator(".errorlist")).to_contain_text("neither a URL")
    photograph(page, "error")
    page.get_by_label("URLs").fill("/groups/")
    page.get_by_role("button", name="Purge").click()
    expect(page.locator(".messagelist")).to_contain_text("Purged the URL '/groups/'")
    assert "stored" in status()

    page.get_by_label("URLs").fill("/gro*\n/gruops/")
    page.get_by_role("button", name="Purge").click()
    expect(page.locator(".messagelist .success")).to_contain_text("that match")
    expect(page.locator(".messagelist .warning")).to_contain_text("no route of this site")
    assert "stored" in status()
