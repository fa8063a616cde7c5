import random
import statistics
from dataclasses import dataclass, field


@dataclass
class Comparison:
    """Contenders that were measured side by side. The first is the one that ratios are to."""

    title: str
    unit: str
    samples: dict  # contender to one figure per round
    targets: dict = field(default_factory=dict)  # contender to the highest ratio allowed

    def ratios(self, name):
        """Round by round, so that a slow moment of the machine's cancels out."""
        base = next(iter(self.samples.values()))
        return [own / theirs for own, theirs in zip(self.samples[name], base, strict=True)]

    def lines(self):
        yield f"\n{self.title}"
        for name, figures in self.samples.items():
            low, ratio, high = statistics.quantiles(self.ratios(name), method="inclusive")
            line = f"  {name:34}{statistics.median(figures):9.1f} {self.unit}"
            line += f"{ratio:8.3f}x  ({low:.3f} to {high:.3f})"
            if target := self.targets.get(name):
                line += f"  target {target:g}x: {'met' if ratio <= target else 'MISSED'}"
            yield line


def interleave(contenders, rounds):
    """Each contender's results, from rounds in shuffled order after one to warm up."""
    results, order = {name: [] for name in contenders}, random.Random(1)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            results[name].append(contenders[name]())
    return {name: figures[1:] for name, figures in results.items()}
