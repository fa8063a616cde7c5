"""Middleware may replace `request.headers`, which then says something else than META."""

from collections.abc import Mapping

from django.http import HttpRequest

from django_stampede.pages.config import meta_name


def as_meta(headers: Mapping[str, str]) -> dict[str, str]:
    return {meta_name(name): value for name, value in headers.items()}


def value_of(request: HttpRequest, key: str) -> object:
    """What a view could read under this META key, in either place. None if it is in neither."""
    value, headers = request.META.get(key), vars(request).get("headers")
    if headers is None or not key.startswith("HTTP_"):
        return value
    other = headers.get(key.removeprefix("HTTP_").replace("_", "-"))
    return value if other == value else (value, other)
