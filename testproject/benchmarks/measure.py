import random
import statistics
import time
from dataclasses import dataclass, field

ROUNDS, CALLS = 21, 200


@dataclass
class Comparison:
    """Contenders that were measured side by side. The first is the one that ratios are to."""

    title: str
    unit: str
    samples: dict  # contender to one figure per round
    targets: dict = field(default_factory=dict)  # contender to the highest ratio allowed
    counts: dict = field(default_factory=dict)  # a column's heading to a count per contender
    most_round_trips: dict = field(default_factory=dict)  # contender to its target

    def ratios(self, name):
        """Round by round, so that a slow moment of the machine's cancels out."""
        base = next(iter(self.samples.values()))
        return [own / theirs for own, theirs in zip(self.samples[name], base, strict=True)]

    def lines(self):
        """A Markdown table, and under it a line for each target."""
        headings = self.title, f"Median, {self.unit}", "Ratio", *self.counts
        yield f"\n{_row(headings)}\n{'|---' * len(headings)}|"
        for place, (name, figures) in enumerate(self.samples.items()):
            low, ratio, high = map(_ratio, self._quartiles(name))
            spread = f"{ratio} ({low}\N{EN DASH}{high})" if place else "1"
            counts = (f"{round(column[name], 1):g}" for column in self.counts.values())
            label = f"`{name}`" if name.startswith("{%") else name
            yield _row((label, figure(statistics.median(figures)), spread, *counts))
        if self.targets or self.most_round_trips:
            yield ""
        for name, most in self.targets.items():
            yield _verdict(name, self._quartiles(name)[1], most, "times")
        for name, most in self.most_round_trips.items():
            yield _verdict(name, self.counts["Round trips"][name], most, "round trips")

    def _quartiles(self, name):
        return statistics.quantiles(self.ratios(name), method="inclusive")


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _ratio(number):
    return f"{number:.{3 if number < 0.2 else 2 if number < 10 else 1}f}"


def _row(cells):
    return f"| {' | '.join(cells)} |"


def _verdict(name, found, most, unit):
    return f"- {name}, at most {most:g} {unit}: {'met' if found <= most else 'MISSED'}"


def interleave(contenders, rounds):
    """Each contender's results, from rounds in shuffled order after one to warm up."""
    results, order = {name: [] for name in contenders}, random.Random(1)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            results[name].append(contenders[name]())
    return {name: figures[1:] for name, figures in results.items()}


def timed(call, prepare=None, calls=CALLS):
    def microseconds():
        if prepare:
            prepare()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - began) / calls * 1e6

    return microseconds


def checked(call, check, calls=CALLS):
    """Like `timed`, and each result goes to `check` while the clock is stopped."""

    def microseconds():
        took = 0
        for _ in range(calls):
            began = time.perf_counter()
            result = call()
            took += time.perf_counter() - began
            check(result)
        return took / calls * 1e6

    return microseconds


def compare(title, calls, targets):
    samples = interleave({name: timed(call) for name, call in calls.items()}, ROUNDS)
    return Comparison(title, "µs", samples, targets)
