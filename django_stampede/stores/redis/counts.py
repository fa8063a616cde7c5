"""The CountStore protocol on Redis."""

from collections.abc import Mapping, Sequence

from django_stampede.core.counts import MAX_LABELS, Sheet
from django_stampede.stores.redis import breaker
from django_stampede.stores.redis.scripts import Script
from django_stampede.stores.redis.sender import BATCH, Sender, ms

ADD = Script("counts", writes=False, resend=False)
READ = Script("read_counts", writes=False)


class RedisCounts(Sender):
    """Each script has one key, so the sheets may lie on any shards."""

    def _sheet_key(self, sheet: Sheet) -> str:
        return f"{self._names.helpers}stats:{sheet.series}:{sheet.hour}"

    def takes_counts(self, sheet: Sheet) -> bool:
        try:
            self.check([self._sheet_key(sheet)])
        except breaker.ERRORS:
            return False
        return True

    async def add_counts(self, sheet: Sheet, counts: Mapping[str, int], ttl: float) -> None:
        key = self._sheet_key(sheet)
        pairs = [
            part for label, n in counts.items() for part in (n, label.encode(errors="replace"))
        ]
        try:
            for at in range(0, len(pairs), 2 * BATCH):
                await self._run(ADD, [key], (ms(ttl), MAX_LABELS, *pairs[at : at + 2 * BATCH]))
        finally:
            if self._topology.closes_connections:  # no request's end follows, to close it
                self.close_idle()

    async def read_counts(self, sheets: Sequence[Sheet]) -> list[dict[str, int]]:
        keys = [self._sheet_key(sheet) for sheet in sheets]
        self.check(keys)
        return [
            {label.decode(): int(float(n)) for label, n in zip(r[::2], r[1::2], strict=True)}
            for r in await self._run_together([(READ, [key], ()) for key in keys])
        ]
