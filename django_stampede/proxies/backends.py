"""The base class for a proxy or CDN, and the one for Varnish."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from django.http import HttpResponseBase


class Proxy(ABC):
    """One entry of `PROXIES`. To add a CDN, subclass it and write `purge`."""

    # The most keys that one call of `purge` is given.
    batch_size = 100

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.location: str = params.get("LOCATION", "")
        self.options: Mapping[str, Any] = params.get("OPTIONS", {})

    def allow(self, response: HttpResponseBase, keys: Sequence[str], seconds: int) -> None:
        """Tell the proxy that it may keep this response, until one of the keys is purged."""
        response["Surrogate-Control"] = f"max-age={seconds}"
        response["Surrogate-Key"] = " ".join(keys)

    @abstractmethod
    def purge(self, keys: Sequence[str]) -> None:
        """Drop each response that has one of the keys. Use a timeout, and raise to be retried."""


class Varnish(Proxy):
    """A Varnish that runs `varnish.vcl`."""

    timeout = 2.0

    def __init__(self, params: Mapping[str, Any]) -> None:
        super().__init__(params)
        self._url = urlsplit(str(self.location))
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError(
                f'LOCATION must be a URL such as "http://127.0.0.1:6081", not {self.location!r}.'
            )
        self._address = self._url.hostname, self._url.port

    def purge(self, keys: Sequence[str]) -> None:
        connect = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        with closing(connect(*self._address, timeout=self.timeout)) as connection:
            connection.request("PURGE", "/", headers={"Surrogate-Key": " ".join(keys)})
            response = connection.getresponse()
        # With another VCL the request reaches Django, and a view may answer it with a 200.
        if response.status != 200 or response.getheader("Stampede-Purged") is None:
            raise OSError(
                f"Varnish answered {response.status} and did not purge. Check that it runs "
                "varnish.vcl, and that the ACL there lists this host."
            )
