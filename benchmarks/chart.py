"""The table's ratios as a picture."""

from pathlib import Path


def draw(file: Path, rows: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.3 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    bars = axes.barh(places, [ratio - 1 for ratio in rows.values()], 0.65, 1, color="#4c8fc4")
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in rows.values()], padding=4, size=8)
    axes.axvline(1, color="0.4", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(places, list(rows))
    axes.set(xlabel="PyTorch's time / minigrad's, in minigrad's slower layout", ylim=(len(rows) - 0.4, -0.6))
    figure.savefig(file, dpi=90)
