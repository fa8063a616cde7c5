import statistics

from matplotlib.figure import Figure

SHOWN = ("Hit, 100 B", "Async hit", "Page hit", "Cold stampede, 4 x 50 callers: p99 delay")
PEERS = ("django-", "dogpile", "cacheops", "cashews", "cache_page")


def draw(comparisons, path):
    panels = [next((c for c in comparisons if c.title.startswith(t)), None) for t in SHOWN]
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, comparison in zip(figure.subplots(2, 2).flat, panels, strict=True):
        if comparison is None:
            axes.set_axis_off()
            continue
        medians = {name: statistics.median(figures) for name, figures in comparison.samples.items()}
        names = sorted(medians, key=medians.get, reverse=True)
        colours = ["#9aa4b3" if name.startswith(PEERS) else "#0072b2" for name in names]
        axes.bar_label(
            axes.barh(names, [medians[n] for n in names], color=colours), fmt="%.0f", padding=3
        )
        axes.set_title(f"{comparison.title} ({comparison.unit})", loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Shorter is better. django-stampede is blue.", fontsize=11)
    figure.savefig(path, dpi=100)
