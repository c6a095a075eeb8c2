"""What a run spends outside its steps: answering --help, resuming early and late, and saving.

python benchmarks/overheads.py
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import made_up
from timing import ROOT, python, script
from voxcpm import speed as voxcpm_speed

import common

LATE = 100_000
LONG = {  # a demo with room for that many steps
    "chargclm": f"--epochs {LATE}",
    "riemann": f"--epochs {LATE} --steps {2 * LATE} --multimodal 0",
    "armt": f"--steps {2 * LATE} --stage-a {2 * LATE} --eval-n 1",
    "voxcpm": f"--steps {2 * LATE}",
    "tabulm": f"--steps {2 * LATE}",
}


def fast_forward(name: str, out: Path) -> None:
    """Rewrite the newest save and the log as if the run had taken LATE steps, with its data position to match."""
    save = common.saves(out)[0].rename(out / f"step_{LATE:07d}")
    pattern, changes = {
        "chargclm": ("Turing_*.pt", {"epoch": LATE // 200}),
        "riemann": ("training_state.json", {"tokens_seen": LATE * 8 * 128}),
        "armt": ("last.pt", {}),
        "voxcpm": ("training_state.json", {"epoch": LATE // 5}),
        "tabulm": ("tabulm_model*.pt", {"loop": LATE // 10, "lr_scheduler_state_dict": {"num_iters": LATE}}),
    }[name]
    [path] = save.glob(pattern)
    state = common.load(path) | changes
    if name == "armt":
        state["sampler"]["pool_state"]["epoch"] = [LATE // 30] * 2
    common.write(path, state)
    log = (out / "train_log.jsonl").write_text("".join(json.dumps({"step": n, "loss": 1}) + "\n" for n in range(LATE)))
    common.write(save / "run.json", common.load(save / "run.json") | {"step": LATE, "log_bytes": log})
    sums = {file: common.checksum(save / file) for file in common.load(save / "checksums.json")}
    common.write(save / "checksums.json", sums)


def answer_seconds(name: str, flag: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, ROOT / f"train_{name}.py", flag], capture_output=True)
    return time.perf_counter() - began


def resume_seconds(name: str, out: Path) -> list[float]:
    """Of a whole process that resumes, takes one step and saves: from step 10, and from LATE."""
    flags = "--demo", "--out", out, *LONG[name].split(), "--stop-at"
    script(name, *flags, 10)
    early = min(script(name, *flags, stop).seconds for stop in (11, 12))
    fast_forward(name, out)
    return [early, min(script(name, *flags, LATE + more).seconds for more in (1, 2))]


def large_runs(folder: Path) -> dict[str, list[object]]:
    """The flags of one short step at each script's usual size."""
    made_up.write_tokenizer(folder, 50257)
    (text := folder / "text.txt").write_text("\n".join(made_up.sentences(200, 1000)))
    python(voxcpm_speed.__file__, "set_up_noise", base := folder / "base", "real", 1)
    (folder / "a.csv").write_text("a,b\nc,1\n")
    return {
        "chargclm": ["--data", text, "--grad-accum", 1, "--seq-len", 8],
        "riemann": ["--data", text, "--tokenizer", folder, "--no-pretrained-init", "--grad-accum", 1, "--seq-len", 8],
        "voxcpm": ["--data", base, "--pretrained_path", base],
        "tabulm": ["--data", folder / "a.csv", "--grad-accum", 1],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in LONG:
            helped, refused = (statistics.median(answer_seconds(name, f) for _ in range(3)) for f in ("-h", "--sede"))
            early, late = resume_seconds(name, folder / name)
            print(f"{name}: --help {helped:.1f} s, a mistyped flag {refused:.1f} s; ", end="")
            print(f"resuming at step 10 {early:.1f} s, at {LATE:,} {late:.1f} s", flush=True)
        for name, flags in large_runs(folder).items():
            out = folder / f"large-{name}"
            script(name, *flags, "--out", out, "--cache-dir", folder / "cache", "--stop-at", 1, "--log-every", 1)
            files = [path.stat() for path in (out / "latest").iterdir()]
            logged_at = (out / "train_log.jsonl").stat().st_mtime
            seconds = (out / "latest").lstat().st_mtime - logged_at  # the link is made once the checkpoint is complete
            print(f"{name}: saved {sum(file.st_size for file in files) / 1e6:,.0f} MB in {seconds:.2f} s", flush=True)
