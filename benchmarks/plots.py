"""Training loss against time."""

from pathlib import Path


def draw(path: Path, curves: dict[str, list[tuple[float, float]]], unit: str, highest: float) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), label=name)
    axes.set(xlabel="seconds from the start", ylabel=f"training loss, {unit}", xlim=(0, None), ylim=(None, highest))
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})
