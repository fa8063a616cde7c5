"""Concurrent visitors of different tenants, under real web servers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from testproject.lab.burst import request
from testproject.servers import web_server

URLS = ["/unread/", "/thread-local/", "/asgiref/", "/async/", "/fragment/"]
SERVERS = {
    "gunicorn": ("wsgi", "--threads=8"),
    "uvicorn": ("asgi", "--lifespan=off", "--timeout-worker-healthcheck=60"),
}


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
def test_each_tenant_gets_its_own_pages_from_the_cache(cache, settings, server):
    chance = random.Random(0)
    visits = [(chance.choice(URLS), chance.choice("ab-")) for _ in range(300)]
    app, *options = SERVERS[server]
    env = {"CACHE": json.dumps(settings.CACHES["default"]), "DJANGO_SETTINGS_MODULE": ""}

    def ask(visit):
        url, tenant = visit
        return request(running.port, url, headers={} if tenant == "-" else {"X-Tenant": tenant})

    site = f"tests.support.tenant_site:{app}"
    with (
        web_server(server, site, "--workers=2", *options, env=env) as running,
        ThreadPoolExecutor(12) as visitors,
    ):
        tenants, renders = zip(*(a.text.split() for a in visitors.map(ask, visits)), strict=True)
    assert list(tenants) == ["-" if url == "/unread/" else tenant for url, tenant in visits]
    assert len(set(renders)) < len(visits) / 5  # 13 differ, and each process learns what to watch
