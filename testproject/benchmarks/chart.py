import math
import statistics

from matplotlib.figure import Figure

from testproject.benchmarks.measure import figure as spelled

# By the start of their titles, in rows of three.
SHOWN = (
    *("Wagtail, anonymous, loopback", "Wagtail, logged in, loopback", "Oscar product page"),
    *("Twenty warm fragments", "Page hit, 10 KB", "Cold stampede, 4 x 50 callers: p99 delay"),
    *("Hit, 100 B", "Async hit", "Twenty cold fragments"),
)
OURS, PEER = "#0072b2", "#9aa4b3"
PEERS = ("Django", "django-", "dogpile", "cacheops", "cashews", "cache_page", "{% cache %}")


def is_peer(name):
    return name.startswith((*PEERS, "wagtail-", "uncached")) and "stampede" not in name


def draw(comparisons, path):
    found = (next((c for c in comparisons if c.title.startswith(t)), None) for t in SHOWN)
    panels = list(filter(None, found))
    if not panels:
        raise SystemExit("The chart shows none of these sections.")
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(14, 0.4 + 2.5 * rows), layout="constrained")
    for place, comparison in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 3, place)
        medians = {name: statistics.median(figures) for name, figures in comparison.samples.items()}
        names = sorted(medians, key=medians.get, reverse=True)
        colours = [PEER if is_peer(name) else OURS for name in names]
        bars = axes.barh(names, [medians[name] for name in names], color=colours)
        axes.bar_label(bars, fmt=spelled, padding=3)
        axes.set_title(f"{comparison.title} ({comparison.unit})", loc="right", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Shorter is better. django-stampede is blue.", fontsize=11)
    figure.savefig(path, dpi=100)
