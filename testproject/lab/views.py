import time

from django.http import Http404, HttpResponse, HttpResponseBadRequest, JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from django_stampede import LockTimeout, get_cache
from testproject.lab.burst import burst
from testproject.lab.strategies import KEY, STRATEGIES

MAX_BURST = 200
REFRESH_LIMIT = 30


def lab(request):
    return render(request, "lab/lab.html", {"strategies": list(STRATEGIES), "most": MAX_BURST})


def read(request, strategy):
    if strategy not in STRATEGIES:
        raise Http404
    try:
        return HttpResponse(STRATEGIES[strategy](get_cache()))
    except LockTimeout:
        return HttpResponse("failed", status=503)


def state(request):
    return JsonResponse({"state": get_cache().inspect(KEY).state})


@require_POST
def expire(request):
    get_cache().delete(KEY)
    return state(request)


@require_POST
def make_stale(request):
    get_cache().mark_stale(KEY)
    return state(request)


@require_POST
def fire(request):
    """The server sends the burst, as a browser would send only six requests at a time."""
    strategy, count = request.POST.get("strategy"), request.POST.get("count", "")
    if strategy not in STRATEGIES or not count.isdecimal() or not 1 <= int(count) <= MAX_BURST:
        return HttpResponseBadRequest(f"Choose a strategy, and 1 to {MAX_BURST} requests.")
    cache = get_cache()
    before = cache.get("lab:queries", 0)
    port = request.META["gunicorn.socket"].getsockname()[1]  # our own, whatever Host says
    answers = burst(port, f"/lab/read/{strategy}/", int(count))
    if any(answer.text == "stale" for answer in answers):
        deadline = time.monotonic() + REFRESH_LIMIT
        while cache.inspect(KEY).state == "stale" and time.monotonic() < deadline:
            time.sleep(0.02)
    runs = [f"lab:query:{n + 1}" for n in range(before, cache.get("lab:queries", 0))]
    requests = [
        {"start": a.start, "end": a.end, "outcome": a.text if a.status == 200 else "failed"}
        for a in answers
    ]
    queries = list(cache.get_many(runs).values())
    return JsonResponse(
        {"requests": requests, "queries": queries, "state": cache.inspect(KEY).state}
    )
