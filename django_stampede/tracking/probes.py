"""Probes: the queries that an entry was built from, each with its marks and a digest of its rows.

After a write, the probes that have one of its marks are run again. If all give the same rows, the
entry is as good as new. A probe without a question cannot be run, and then the entry is rebuilt.
"""

import hashlib
import hmac
import json
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from django.db import connections, transaction
from django.utils.crypto import salted_hmac

from django_stampede.core.database import DatabaseUse, Question, SelectRun
from django_stampede.core.tables_read import tables_in
from django_stampede.runtime.primitives import clock
from django_stampede.tracking.marks import WHOLE_TABLE, Marks, pack_marks
from django_stampede.tracking.selects import MAX_ROWS, digests_of, params_of, tenant_of

MAX_PROBES = 500
MAX_SECONDS = 0.25
# Each hit fetches them along with the entry.
MAX_BYTES = 64_000
_SIGNATURE_SIZE = 32


class QueryProbe(NamedTuple):
    marks: Marks
    digest: str = ""  # of the question and its answer
    question: Question | None = None
    unread: Sequence[int] = ()  # the positions of the quiet columns that the digest leaves out


def summarize(
    use: DatabaseUse, earlier: DatabaseUse, tables: Collection[str], *, is_output: bool
) -> tuple[bytes, bytes]:
    """An entry's marks and probes, as it keeps them. `earlier` is what its caller had read."""
    # Whoever gets a value can read any of its attributes later.
    fields_read = use.fields_read | earlier.fields_read if is_output else None
    probes = list(_probes_in(use, fields_read))
    # The entry may show those rows too. They are not asked for again, as the parameters may be
    # personal.
    probes += (QueryProbe(each.marks, each.digest) for each in _probes_in(earlier, fields_read))
    probes = _distinct(probes, tables)

    marks: dict[str, set[str]] = defaultdict(set)
    for probe in probes:
        for table, each in probe.marks.items():
            marks[table].update(each)
    unexplained = {table: {WHOLE_TABLE} for table in tables if table not in marks}
    if unexplained:
        probes.append(QueryProbe(unexplained))
        marks |= unexplained
    if all(WHOLE_TABLE in each for each in marks.values()) and not any(p.question for p in probes):
        return b"", b""
    packed_marks = pack_marks(marks)
    packed = _pack(probes) if len(probes) <= MAX_PROBES else b""
    if not packed or len(packed) > MAX_BYTES:
        packed = _pack([QueryProbe(marks)])
    return (packed_marks, packed) if len(packed) <= MAX_BYTES else (b"", b"")


def _probes_in(use: DatabaseUse, fields_read: Collection[int] | None) -> Iterator[QueryProbe]:
    for select in use.selects.copy():
        yield _probe_of(select, fields_read)
    whole_tables = use.whole_tables.copy()
    for part in use.parts.copy():
        probes = unpack_probes(part.probes)
        if probes is None:
            whole_tables |= tables_in(part.listed)
        yield from probes or ()
    yield QueryProbe(dict.fromkeys(whole_tables, (WHOLE_TABLE,)))


def _probe_of(select: SelectRun, fields_read: Collection[int] | None) -> QueryProbe:
    question = select.question
    if question is None:
        return QueryProbe(dict(select.marks))
    quiet = zip(question.quiet, select.quiet_fields, strict=True)
    unread = [] if fields_read is None else [at for at, field in quiet if field not in fields_read]
    return QueryProbe(
        dict(select.marks), _digest(question, select.digests, unread), question, unread
    )


def _digest(question: Question, digests: Sequence[bytes], unread: Sequence[int]) -> str:
    digest = hashlib.sha256(repr((question, list(unread))).encode())
    for position, each in zip((None, *question.quiet), digests, strict=True):
        if position not in unread:
            digest.update(each)
    return digest.hexdigest()[:32]


def _distinct(probes: Iterable[QueryProbe], tables: Collection[str]) -> list[QueryProbe]:
    """Each once, with the marks of tracked tables only.

    A fragment inherits what its page has read, without the questions, and the page inherits that
    back. Where the page has the question with the same answer, that one speaks for both.
    """
    by_digest: dict[str, QueryProbe] = {}
    without_digest: dict[str, set[str]] = defaultdict(set)
    for probe in probes:
        marks = {table: each for table, each in probe.marks.items() if table in tables}
        if not probe.digest:
            for table, each in marks.items():
                without_digest[table].update(each)
        elif marks and (probe.question or probe.digest not in by_digest):
            by_digest[probe.digest] = probe._replace(marks=marks)
    return [*by_digest.values(), *([QueryProbe(without_digest)] if without_digest else [])]


def _signature(packed: bytes) -> bytes:
    return salted_hmac("django_stampede.probes", packed, algorithm="sha256").digest()


def _pack(probes: Sequence[QueryProbe]) -> bytes:
    packed = zlib.compress(json.dumps(probes, separators=(",", ":"), default=sorted).encode(), 1)
    try:
        return _signature(packed) + packed
    except Exception:  # the project has no SECRET_KEY
        return b""


def unpack_probes(signed: bytes) -> list[QueryProbe] | None:
    """None unless this project signed them: write access to Redis must not mean running SQL."""
    packed = signed[_SIGNATURE_SIZE:]
    if not (packed and hmac.compare_digest(signed[:_SIGNATURE_SIZE], _signature(packed))):
        return None
    return [
        QueryProbe(marks, digest, asked and Question._make((*asked[:-1], tuple(asked[-1]))), unread)
        for marks, digest, asked, unread in json.loads(zlib.decompress(packed))
    ]


def give_same_rows(probes: Sequence[QueryProbe]) -> bool:
    """Run them. An error, or too much time, counts as a change."""
    deadline = clock() + MAX_SECONDS
    try:
        return all(clock() < deadline and _gives_same_rows(probe) for probe in probes)
    except Exception:
        return False


def _gives_same_rows(probe: QueryProbe) -> bool:
    question = probe.question
    if question is None or not question.sql.lstrip("(").startswith("SELECT "):
        return False
    connection = connections[question.alias]
    if tenant_of(connection) != question.tenant:
        return False
    # Without a savepoint, an error would abort the caller's transaction on PostgreSQL.
    savepoint = nullcontext() if connection.get_autocommit() else transaction.atomic(question.alias)
    with savepoint, connection.cursor() as cursor:
        cursor.execute(question.sql, params_of(question))
        rows = cursor.fetchmany(1 if question.is_single else MAX_ROWS + 1)
    digests = digests_of([row[: question.width] for row in rows], question.quiet)
    return _digest(question, digests, probe.unread) == probe.digest
