"""Caching part of a template. It is always rendered inline: a Context serves one thread only."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

from django.template import Context

from django_stampede.core.counts import Result
from django_stampede.core.dependencies import depend_on
from django_stampede.core.entry import SECOND_FORMAT
from django_stampede.core.handle import Handle
from django_stampede.core.loaders import Draft, Loader
from django_stampede.core.lookup import Fresh, Hit, Stale, lookup, serve_hit
from django_stampede.core.options import Options
from django_stampede.core.rebuild import rebuild
from django_stampede.core.refresh import refresh
from django_stampede.holes.fragment import Fragment, output_of, record
from django_stampede.holes.stored import Outdated
from django_stampede.keying import digest, spell
from django_stampede.pages.config import site_settings
from django_stampede.pages.explainer import current_explainer
from django_stampede.pages.keys import locale
from django_stampede.pages.loaders import HIT_FOR_MISS_LIFETIME
from django_stampede.pages.prefetching import reader_for
from django_stampede.runtime.executors import Executor, LeftRunning

FRAGMENT_TAG_PREFIX = "stampede.fragment."
# Stored in place of output that belongs to one visitor, so that the next ones do not queue.
HIT_FOR_MISS = None
Render = Callable[[], str]
# Whether this output is good for one page only: it holds a secret, or had a side effect.
IsPersonal = Callable[[str], bool]


def fragment_tag(name: str, vary_on: Sequence[object]) -> str:
    spelled = str(name), *map(spell, vary_on)
    return _tag_of(spelled) if sum(map(len, spelled)) > _LONGEST_MEMO else _known_tag_of(spelled)


def _tag_of(spelled: tuple[str, ...]) -> str:
    return FRAGMENT_TAG_PREFIX + digest(repr(list(spelled)))


_LONGEST_MEMO = 500
_known_tag_of = lru_cache(maxsize=1024)(_tag_of)


class _FragmentLoader(Loader):
    shares_errors = False
    computes_on_giving_up = True
    kind = "fragments"

    def __init__(
        self,
        key: str,
        name: str,
        options: Options,
        record: Callable[[], Fragment],
        is_personal: IsPersonal,
    ) -> None:
        super().__init__({key: name}, options)
        self._record, self._is_personal = record, is_personal
        self.output: Fragment | None = None

    async def run(self, executor: Executor, keys: Sequence[str], _: LeftRunning) -> Fragment:
        self.output = self._record()
        return self.output

    def drafts(self, outcome: Fragment, keys: Sequence[str]) -> Mapping[str, Draft]:
        if self._is_personal(outcome.all_text) or outcome.is_personal:
            return {keys[0]: Draft(HIT_FOR_MISS, HIT_FOR_MISS_LIFETIME, tracked=False)}
        # A worker of 0.1 prints whatever it can decode under a fragment's key.
        flags = SECOND_FORMAT if outcome.holes else 0
        return {keys[0]: Draft(outcome.to_stored(), self.options.lifetime_of(None), True, flags)}

    async def give_up(self, executor: Executor, error: Exception) -> None:
        return None


async def serve_fragment(
    handle: Handle,
    name: str,
    options: Options,
    context: Context,
    body_in: Callable[[Context], tuple[Render, IsPersonal]],
) -> str:
    """The first of the options' tags is the fragment's own."""
    if explainer := current_explainer.get():
        render, is_personal = body_in(context)
        loader = _FragmentLoader(name, name, options, partial(record, context, render), is_personal)
        return output_of(await explainer.fragment(handle, loader, render), context)
    active, release = locale(), site_settings().release
    key = handle.make_key(f"{options.tags[0]}.{active[0]}.{active[1]}{release}", None, None)
    found = await lookup(reader_for(handle, context, name, active), key, name, options)
    if type(found) is Fresh and type(found.value) is str:
        if counter := handle.runtime.counter:
            counter.count("fragments", "hit", name)
        return serve_hit(handle, name, found)  # type: ignore[no-any-return]
    render, is_personal = body_in(context)
    loader = _FragmentLoader(key, name, options, partial(record, context, render), is_personal)
    value: object = HIT_FOR_MISS
    if isinstance(found, Stale) and (answers := await refresh(handle, loader, {key: found.entry})):
        _count(handle, "miss", name)
        value = answers[key].value
    elif isinstance(found, Hit) and found.value is HIT_FOR_MISS:
        _count(handle, "bypass", name)
        depend_on(handle.runtime, found.entry, stale=False)
    elif isinstance(found, Hit) and (text := _output_if_usable(found.value, context)) is not None:
        _count(handle, "stale" if type(found) is Stale else "hit", name)
        serve_hit(handle, name, found)
        return text
    else:
        _count(handle, "miss", name)
        value = (await rebuild(handle, loader, {key: found.entry}))[key].value
    if loader.output is not None:
        return output_of(loader.output, context)
    return render() if (text := _output_if_usable(value, context)) is None else text


def _count(handle: Handle, result: Result, name: str) -> None:
    if counter := handle.runtime.counter:
        counter.count("fragments", result, name)


def _output_if_usable(value: object, context: Context) -> str | None:
    try:
        return output_of(Fragment.from_stored(value), context)
    except Outdated:
        return None
