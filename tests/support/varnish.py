"""The test's site behind a real varnishd with the shipped VCL, and a proxy that only listens."""

import http.client
import subprocess
import tempfile
import threading
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler

from django_stampede.proxies import Proxy
from testproject.servers import free_port, wait_until_listening
from tests.support.callers import PATIENCE


class Recording(Proxy):
    """Calls OPTIONS["purge"] with each batch of keys."""

    def purge(self, keys):
        self.options["purge"](keys)


class Reply(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage

    @property
    def is_varnishs(self):
        return "varnish; hit" in self.headers.get("Cache-Status", "")


@contextmanager
def behind_varnish(settings):
    """Gives `send(url, method, **headers)`. Call it once the site's middleware is complete."""

    def send(url="/page/", method="GET", **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as client:
            headers = {"Host": "testserver"} | {k.replace("_", "-"): v for k, v in headers.items()}
            client.request(method, url, headers=headers)
            response = client.getresponse()
            return Reply(response.status, response.read().decode(), response.headers)

    port = free_port()
    proxy = {"BACKEND": "django_stampede.proxies.Varnish", "LOCATION": f"http://127.0.0.1:{port}"}
    settings.STAMPEDE_PAGES = {**getattr(settings, "STAMPEDE_PAGES", {}), "PROXIES": [proxy]}
    with (
        ThreadedWSGIServer(("127.0.0.1", 0), WSGIRequestHandler) as django,
        tempfile.TemporaryDirectory() as folder,
    ):
        django.set_app(WSGIHandler())
        threading.Thread(target=django.serve_forever, args=[0.01], daemon=True).start()
        shipped = (files("django_stampede.proxies") / "varnish.vcl").read_text()
        vcl = Path(folder, "site.vcl")
        vcl.write_text(shipped.replace('"8000"', f'"{django.server_port}"'))
        command = ["varnishd", "-F", "-j", "none", "-T", "none", "-s", "malloc,16m", "-f", vcl]
        command += ["-n", f"{folder}/work", "-a", f"127.0.0.1:{port}", "-p", "thread_pool_min=10"]
        with subprocess.Popen(command) as varnish:
            try:
                wait_until_listening(varnish, port)
                yield send
            finally:
                varnish.terminate()
                django.shutdown()
