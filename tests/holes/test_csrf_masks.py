"""The tokens that fill holes are Django's kind, though Django does not make them."""

import itertools
from collections import Counter

import pytest
from django.http import HttpResponse
from django.middleware.csrf import CSRF_ALLOWED_CHARS, CsrfViewMiddleware, get_token
from django.test import RequestFactory
from hypothesis import example, given, settings
from hypothesis import strategies as st

from django_stampede.holes.tokens import token_for
from django_stampede.hooks import private


def request_with(secret):
    return RequestFactory().get("/", **{private.CSRF_SECRET: secret})


def is_accepted(token, secret):
    request = RequestFactory().post("/", {"csrfmiddlewaretoken": token})
    request.COOKIES["csrftoken"] = secret
    return CsrfViewMiddleware(HttpResponse).process_view(request, HttpResponse, (), {}) is None


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(CSRF_ALLOWED_CHARS, min_size=32, max_size=32))
@example(CSRF_ALLOWED_CHARS[0] * 32)
@example(CSRF_ALLOWED_CHARS[-1] * 32)
def test_django_accepts_a_token_with_its_own_secret_only(secret):
    token = token_for(request_with(secret))
    assert len(token) == 64 and secret not in token
    assert is_accepted(token, secret)
    assert not is_accepted(token, secret[1:] + ("b" if secret[-1] == "a" else "a"))


def test_the_request_is_left_as_django_leaves_it():
    token_for(ours := request_with("s" * 32))
    get_token(theirs := request_with("s" * 32))
    for name in (private.CSRF_SECRET, private.CSRF_USED):
        assert ours.META[name] == theirs.META[name]
    assert ours.META.keys() == theirs.META.keys()


def test_no_two_masks_are_alike():
    request = request_with("s" * 32)
    assert len({token_for(request)[:32] for _ in range(100)}) == 100


def test_each_character_of_a_mask_is_as_likely(monkeypatch):
    every_byte, request = itertools.cycle(range(256)), request_with("s" * 32)
    monkeypatch.setattr("secrets.token_bytes", lambda count: bytes([next(every_byte)]))
    masks = "".join(token_for(request)[:32] for _ in range(62))
    assert Counter(masks) == dict.fromkeys(CSRF_ALLOWED_CHARS, 32)


def test_a_malformed_secret_is_left_to_django():
    with pytest.raises(ValueError, match="substring not found"):
        token_for(request_with("-" * 32))
