"""The host that the warming tests use, and sitemaps for it."""

BASE = "--base-url=https://shop.example"


def visit(site, url="/page/", **headers):
    return site.get(url, secure=True, host="shop.example", **headers)


def urlset(count, extra=""):
    entry = f"<url><loc> https://shop.example/page/ </loc>{extra}</url>"
    return f'<urlset xmlns="http://www.sitemaps.org/schemas/sitemap/0.9">{entry * count}</urlset>'
