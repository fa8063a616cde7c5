"""Lists and sitemaps as they come."""

import gzip
import os
import subprocess
import sys

import pytest
from django.http import Http404, HttpResponse

from testproject.servers import ROOT
from tests.support.site import is_hit
from tests.support.warming import BASE, urlset, visit

pytestmark = pytest.mark.parametrize("site", ["decorator"], indirect=True)
URL = "https://shop.example/page/"
RSS = f"""<rss version="2.0" xmlns:atom="http://www.w3.org/2005/Atom"><channel>
<link>{URL}feed/</link><image><link>{URL}logo/</link></image>
<item><link>{URL}</link><atom:link rel="replies" href="{URL}replies/"/></item>
</channel></rss>"""
ATOM = f"""<feed xmlns="http://www.w3.org/2005/Atom"><link href="{URL}feed/"/>
<entry><link rel="enclosure" href="{URL}a.mp3"/><link href="{URL}"/></entry>
<entry><link rel="alternate" href="{URL}"/><source><link href="{URL}b/"/></source></entry>
</feed>"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.txt", f"\ufeff{URL}\r\n\r\n".encode()),
        ("s.xml", gzip.compress(urlset(1).encode(), mtime=0)),
        ("s.xml.gz", urlset(1).encode()),
        ("s.xml", f'\ufeff\n<?xml version="1.0"?>{urlset(1)}'.encode()),
        ("s.xml", urlset(1).encode("utf-16")),
        ("s.xml", urlset(1).replace("https://shop", "http://shop").encode()),
        ("feed/", RSS.encode()),
        ("feed/", ATOM.encode()),
    ],
    ids=["text", "gzip", "no gzip", "bom", "utf-16", "http", "rss", "atom"],
)
def test_a_sitemap_is_read_by_its_content(site, warm, caplog, name, content):
    def sitemap(request):
        if request.GET:
            raise Http404
        return HttpResponse(content)

    site.route(sitemap, name)
    site.page()
    assert warm(BASE, f"--sitemap=/{name}")["counts"] == (1, 0, 0)
    assert (is_hit(visit(site)), caplog.text) == (True, "")


@pytest.fixture
def listed(site, run_command, tmp_path):
    def run(text):
        (file := tmp_path / "urls").write_text(text)
        output, status = run_command(BASE, "--dry-run", "--urls-file", file)
        due = [line.split()[1] for line in output.splitlines() if line.startswith("due ")]
        return output if status else due

    return run


@pytest.mark.parametrize(
    "text",
    [
        'Top pages,Clicks,CTR\n{0}a,12,3.5%\n"{0}b,c",1,0%\n,,\n',
        "Report for May\n\nClicks;Page\n12;{0}a\n1;{0}b,c\n",
        "{0}a\t12\n{0}b,c\t1\n",
        '"{0}a"\n"{0}b,c"\n',
        "URL\n{0}a\n{0}b,c\n",
        "{0}a\n{0}b,c\n",
        '"Address","Type"\n"{0}a","text/html; charset=UTF-8"\n"{0}b,c","text/html; a=b"\n',
        'Address,Type\n{0}a,text/html; charset=UTF-8\n"{0}b,c",text/html\n',
        'Page,Title\n{0}a,"One\ttab"\n"{0}b,c",Plain\n',
        'Title,Page\n"Two\n/lines",{0}a\n"One\r\n\r\nmore","{0}b,c"\n',
        "Page;CTR, in %\n{0}a;3,5\n{0}b,c;1,0\n",
        '"{0}a",12\n"{0}b,c",1\n',
    ],
)
def test_a_tables_column_of_urls_is_used(listed, text):
    assert sorted(listed(text.format(URL))) == [f"{URL}a", f"{URL}b,c"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("From,To\n/a,/b\n", "several columns"),
        ('Page,Title\n/a,Fine\n/b,"No end\n/c,Lost\n', "line 3: it is not valid CSV"),
        ("Title,Page\nOne,/a\nTwo\n", "line 3: it has no column 2"),
        ("Page,Clicks\n/a,1\n/b,c,2\n", "line 3: it has 3 cells, and the rows above have 2"),
        ("Page,Clicks,CTR\n/a,1\n", "line 2"),
        ("\0/\0a\0\n", "not UTF-8"),
        ("Query,Clicks\nshoes,12\n", "not a URL"),
        ("shop.example/a\n/b\n", "line 1"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(listed, text, cause):
    assert cause in listed(text)


def test_a_source_without_urls_is_warned_about(site, warm, run_command, tmp_path):
    (file := tmp_path / "urls").write_text("# none yet\n")
    site.route(lambda request: HttpResponse("<sitemapindex><sitemap/></sitemapindex>"), "i.xml")
    sources = BASE, "--sitemap=/i.xml", "--urls-file", file
    assert [item["reason"] for item in warm(*sources)["warnings"]] == ["it lists no URLs"] * 2
    output, status = run_command(*sources, "--verbosity=0")
    assert (output.count("Warning: "), status) == (2, 0)


def test_a_reader_who_has_gone_causes_no_traceback(site):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "django", "warm_cache", "--dry-run", f"--url={URL}"]
    with open(writing, "w"):
        done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, cwd=ROOT, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
