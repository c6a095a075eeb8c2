"""Compare training runs: a table of their results, and a plot of their validation losses.

    python extras/compare_runs.py runs/a-1 runs/a-2 runs/b-1 runs/b-2 --plot losses.svg

Runs that differ only in their seed share a row, which gives their mean and standard deviation.
"""

import argparse
import json
import statistics
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

# These flags do not change what is trained.
IGNORED = set(
    """seed out resume continue_run overwrite checkpoint checkpoint_root stop_at max_minutes save_minutes save_every
    log_every cache_dir preset_values""".split()
)
AXES = ("tokens", "seconds", "step")


class Run(NamedTuple):
    settings: dict[str, Any]  # the script, a checksum of its code, its flags, and the step that the run has reached
    results: dict[str, float | None]
    validations: list[dict[str, float]]  # each has val_loss, and the AXES as they stood then


def read_run(folder: Path) -> Run:
    state = json.loads((folder / "latest" / "run.json").read_bytes())
    flags = {f"--{name.replace('_', '-')}": value for name, value in state["flags"].items() if name not in IGNORED}
    log = (folder / "train_log.jsonl").read_bytes()[: state["log_bytes"]]  # a killed run logs past its checkpoint
    validations = []
    so_far: dict[str, float] = {}
    for record in map(json.loads, log.splitlines()):
        so_far |= {axis: record[axis] for axis in AXES if axis in record}
        if record.get("val_loss") is not None:
            validations.append(so_far | {"val_loss": record["val_loss"]})

    losses = [record["val_loss"] for record in validations if record["step"] > 0]
    results = {
        "best val_loss": min(losses, default=None),
        "last val_loss": losses[-1] if losses else None,
        "tokens": so_far.get("tokens"),
        "seconds": so_far.get("seconds"),
    }
    copies = sorted(folder.glob(f"source/step_*/{state.get('script')}"))
    code = f"{zlib.crc32(copies[-1].read_bytes()):08x}" if copies else None
    return Run({"script": state.get("script"), "code": code, **flags, "step": state["step"]}, results, validations)


def group_seeds(runs: list[Run]) -> dict[str, list[Run]]:
    """The runs of each design, under a label made of the settings in which the designs differ."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)]
    versions = {(run.settings["script"], run.settings["code"]) for run in runs}
    if "code" in differing and len(versions) == len(dict(versions)):  # no script was edited, so its name says it all
        differing.remove("code")
    designs = defaultdict(list)
    for run in runs:
        words = [f"{name} {run.settings[name]}" for name in differing if name in run.settings]
        designs[" ".join(words).removeprefix("script ") or "all"].append(run)
    return designs


def summarise(values: list, digits: int) -> str:
    """The mean, and the standard deviation if there is any spread."""
    if None in values:
        return "-"
    mean = f"{statistics.mean(values):,.{digits}f}"
    return f"{mean} +- {statistics.stdev(values):,.{digits}f}" if len(set(values)) > 1 else mean


def print_table(designs: dict[str, list[Run]]) -> None:
    """As Markdown, with aligned columns."""
    digits = {"best val_loss": 4, "last val_loss": 4, "tokens": 0, "seconds": 0}
    rows = [["design", "runs", *digits]]
    for label, runs in designs.items():
        cells = [summarise([run.results[name] for run in runs], digits[name]) for name in digits]
        rows.append([label, str(len(runs)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def plot(designs: dict[str, list[Run]], axis: str, path: Path) -> None:
    """A line for each run, and a colour for each design. The loss at step 0 would dwarf the rest, so it is left out."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for colour, (label, runs) in enumerate(designs.items()):
        for run in runs:
            points = [record for record in run.validations if record["step"] > 0]
            x = [record.get(axis, 0) for record in points]
            y = [record["val_loss"] for record in points]
            axes.plot(x, y, ".-", color=f"C{colour}", linewidth=1, label=label if run is runs[0] else None)
    axes.set(xlabel=axis, ylabel="val_loss")
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, format=path.suffix[1:] or "png")  # or it would add a suffix, and might replace a file


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="run folders, of any script")
    parser.add_argument("--plot", type=Path, help="also draw val_loss into this .svg, .png or .pdf file")
    parser.add_argument("--against", choices=AXES, default="tokens", help="the plot's x axis (default: tokens)")
    parser.add_argument("--overwrite", action="store_true", help="let the plot replace a file")
    args = parser.parse_args(argv)
    try:
        runs = [read_run(folder) for folder in args.folders]
        if args.plot and args.plot.exists() and not args.overwrite:
            raise ValueError(f"{args.plot}: exists; give another name, or --overwrite")
        designs = group_seeds(runs)
        print_table(designs)
        if args.plot:
            if not all(run.validations and args.against in run.validations[-1] for run in runs):
                raise ValueError(f"not every run has logged val_loss and {args.against}; try --against step")
            plot(designs, args.against, args.plot)
    except ModuleNotFoundError:
        parser.exit(2, "error: --plot needs a package that is not installed; pip install matplotlib\n")
    except OSError as error:
        parser.exit(2, f"error: {error.filename}: {error.strerror}; check the path, and that each run has saved\n")
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
