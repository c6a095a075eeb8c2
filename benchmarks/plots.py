"""Plots of a loss against time or compute."""

from pathlib import Path

Curves = dict[str, list[tuple[float, float]]]


def draw(path: Path, curves: Curves, unit: str, highest: float) -> None:
    draw_points(path, curves, "seconds from the start", f"training loss, {unit}", highest, marker="")


def draw_points(path: Path, curves: Curves, x: str, y: str, highest: float | None = None, marker: str = "o") -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), label=name, marker=marker)
    axes.set(xlabel=x, ylabel=y, xlim=(0, None), ylim=(None, highest))
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})
