"""The table's ratios as a picture."""

from pathlib import Path


def draw(file: Path, rows: dict[str, tuple[list[float], list[float], float]]) -> None:
    """For each row: Numba's ratios in each layout, NumPy's, and the target. Bars show the worse layout."""
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.3 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    numba, numpy, targets = zip(*rows.values())
    bars = axes.barh(places, [min(ratios) - 1 for ratios in numba], 0.65, 1, color="#4c8fc4", label="Numba")
    axes.bar_label(bars, [f"{min(ratios):.2f}" for ratios in numba], padding=4, size=8)
    axes.plot(
        [min(ratios) for ratios in numpy], places, "o", color="#e08214", markersize=4, label="NumPy only"
    )
    axes.plot(targets, places, "|", color="black", markersize=13, label="Target")
    axes.axvline(1, color="0.4", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(places, list(rows))
    axes.set(xlabel="PyTorch's time / minigrad's, in minigrad's slower layout", ylim=(len(rows) - 0.4, -0.6))
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=90)
