import logging
import time
import uuid
from functools import wraps

from django.core.exceptions import BadRequest
from django.http import HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.csrf import ensure_csrf_cookie
from django.views.decorators.http import require_POST

from django_stampede import LockTimeout, get_cache
from testproject.lab.burst import request_together
from testproject.lab.forms import MAX_BURST, BurstForm, ReadForm
from testproject.lab.querylog import QueryLog
from testproject.lab.strategies import KEY, STRATEGIES

logger = logging.getLogger(__name__)
REFRESH_LIMIT = 30
TURN_LIMIT = 60


def text(content, status=200):
    return HttpResponse(content, status=status, content_type="text/plain; charset=utf-8")


def endpoint(view):
    """A view for a program to call. It says what went wrong, which only a demo should."""

    @wraps(view)
    def answer(request, **kwargs):
        try:
            return view(request, **kwargs)
        except BadRequest as error:
            return text(str(error), 400)
        except Exception as error:
            logger.exception("%s failed.", request.path)
            return text(f"{type(error).__name__}: {error}", 500)

    return answer


def in_turn(view):
    """All tabs share the key, so none may change it during another's burst."""

    @wraps(view)
    def answer(request):
        turn = get_cache().lock("lab:turn", 30, renew=True)
        try:
            return turn.block(TURN_LIMIT, lambda: view(request))
        except LockTimeout:
            return text("Another tab's burst is still running. Try again when it ends.", 409)

    return answer


def validated(form):
    if not form.is_valid():
        raise BadRequest(" ".join(f"{name}: {errors[0]}" for name, errors in form.errors.items()))
    return form


def key_state():
    return get_cache().inspect(KEY).state


def lab(request):
    strategies = {name: strategy.__doc__ for name, strategy in STRATEGIES.items()}
    return render(request, "lab/lab.html", {"strategies": strategies, "most": MAX_BURST})


@endpoint
def read(request, strategy):
    if strategy not in STRATEGIES:
        return text(f"The strategies are {', '.join(STRATEGIES)}.", 404)
    form = validated(ReadForm(request.GET))
    cache = get_cache("capped" if form.cleaned_data["capped"] else "default")
    query = QueryLog(form.cleaned_data["burst"]).run_query
    try:
        return text(STRATEGIES[strategy](cache, form.cache_key, query))
    except LockTimeout:
        return text("failed: the lock was not free within 5 s", 503)


@endpoint
@ensure_csrf_cookie
def state(request):
    return JsonResponse({"state": key_state()})


@endpoint
@require_POST
@in_turn
def expire(request):
    get_cache().delete(KEY)
    return state(request)


@endpoint
@require_POST
@in_turn
def make_stale(request):
    get_cache().mark_stale(KEY)
    return state(request)


@endpoint
@require_POST
@in_turn
def fire(request):
    """The server sends the burst, as a browser would send only six requests at a time."""
    form, burst = validated(BurstForm(request.POST)), uuid.uuid4().hex
    before = "missing" if form.cleaned_data["keys"] else key_state()
    port = request.META["gunicorn.socket"].getsockname()[1]  # our own, whatever Host says
    answers = request_together(port, form.paths(burst))
    log, note = QueryLog(burst), ""
    if form.cleaned_data["strategy"] == "flexible" and any(a.text == "stale" for a in answers):
        note = wait_for_refresh(log)
        if before == "fresh" and not note:
            note = "set() and remember() store no fresh time, so flexible took the value as stale."
    requests = [
        {
            "start": answer.start,
            "end": answer.end,
            "outcome": "failed" if answer.error else answer.text,
            "error": answer.error,
        }
        for answer in answers
    ]
    result = {"requests": requests, "queries": log.finished(), "note": note}
    return JsonResponse({**result, "before": before, "state": key_state()})


def wait_for_refresh(log):
    """Returns what went wrong with it, if anything."""
    deadline = time.monotonic() + REFRESH_LIMIT
    while time.monotonic() < deadline:
        # Race: a value from set() looks fresh before its refresh has begun. So ask the log first.
        has_run, entry = log.finished(), get_cache().inspect(KEY)
        if entry.last_error:
            return f"The refresh failed: {entry.last_error}"
        if has_run and not entry.rebuilding:
            return ""
        time.sleep(0.02)
    return f"The refresh had not ended after {REFRESH_LIMIT} s."
