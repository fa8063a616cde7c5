"""Real processes that share a cache, for claims that one process cannot show."""

import multiprocessing
import traceback
from contextlib import ExitStack, contextmanager

import django
from django.test import override_settings

# A fork server has no threads, and starts children faster than a fresh interpreter.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["django_stampede.cache", "django.test", "tests.support.callers"])


def _main(pipe, config, flavour, function, args):
    try:
        django.setup()
        from django.core.cache import caches

        from tests.support.callers import Awaited, running_loop

        with override_settings(CACHES={"default": config}), ExitStack() as stack:
            cache = caches["default"]
            if flavour == "async":
                cache = Awaited(cache, stack.enter_context(running_loop()))
            pipe.send((True, function(cache, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


class Child:
    def __init__(self, config, flavour, function, args):
        self._pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_main, args=(theirs, config, flavour, function, args))
        self.process.start()
        theirs.close()

    def result(self, timeout=90):
        assert self._pipe.poll(timeout), "the process gave no answer"
        succeeded, value = self._pipe.recv()
        assert succeeded, value
        return value

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


@contextmanager
def children(config, flavour="sync"):
    """Yields `start(function, *args)`, which calls `function(cache, *args)` in a new process."""
    started = []

    def start(function, *args):
        started.append(Child(config(), flavour, function, args))
        return started[-1]

    try:
        yield start
    finally:
        for child in started:
            child.kill()


class Counter:
    def __init__(self):
        self._value = context.Value("q", 0)

    def add(self):
        with self._value.get_lock():
            self._value.value += 1
            return self._value.value

    @property
    def value(self):
        return self._value.value
