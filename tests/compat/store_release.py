"""Archive a release: its six source files, its log keys, and runs on data that later readers encode otherwise.

    python tests/compat/store_release.py COMMIT

Run it in an empty folder. It writes tests/compat/releases/COMMIT.tar.xz, which never changes afterwards.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import wave
from pathlib import Path

import av
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
ARCHIVES = Path(__file__).with_name("releases")
POLISH = "Mały chłopiec szedł wzdłuż rzeki, a księżyc świecił jasno nad łąką.\n"

CHARGCLM = "--width 8 --blocks 1 --context 16 --global-taps 4 --micro-batch-size 2 --grad-accum 1 --epochs 1 "
CHARGCLM += "--steps-per-epoch 4"
RIEMANN = "--stage tiny0 --tokenizer bpe:262 --seq-len 8 --max-steps 4 --lr 1e-3"
TABULM = "--num-iters 4 --accumulation-steps 1 --morpho-dim 4 --morpho-tr-nlayers 1 --stem-dim 8 --seq-tr-nhead 1 "
TABULM += "--morpho-tr-dim-feedforward 4 --seq-tr-nlayers 1 --seq-tr-dim-feedforward 4 --max-seq-len 48"
VOXCPM = "--pretrained_path base --num_iters 4 --warmup_steps 0 --lora '{enable_lm: true, r: 1}' --distribute "
VOXCPM += "--hf_model_id base"
RUNS = {  # the run folder: its script and flags. Each is stopped after two of its four steps.
    "folded": ("chargclm", f"{CHARGCLM} --data maths.txt"),
    "code-page": ("chargclm", f"{CHARGCLM} --data polish.txt --charset auto"),
    "end-token": ("riemann", f"{RIEMANN} --data-dir none.jsonl --multimodal-data clips.jsonl --multimodal-every 1"),
    "numbers": ("tabulm", f"{TABULM} --csv-dir tables"),
    "segments": ("voxcpm", f"{VOXCPM} --train_manifest segments.jsonl"),
}


def write_inputs():
    Path("maths.txt").write_text("If a ≠ b, take 1½ cups and 10² grains. The rest of this line is plain filler.\n" * 20)
    Path("polish.txt").write_bytes((POLISH * 20).encode("cp1250"))
    Path("none.jsonl").write_text(f"{json.dumps({'text': 'None None None'})}\n" * 60)
    with av.open("clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=48, height=32)
        for level in range(0, 250, 25):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, np.uint8), "rgb24")))
        clip.mux(stream.encode())
    Path("clips.jsonl").write_text(json.dumps({"video": "clip.mp4", "prompt": "None"}))
    Path("tables").mkdir()
    for n in range(3):
        Path(f"tables/{n}.csv").write_text(f"Akarere,Inka\nHuye,({n}00)\nNyanza,RWF 1200\nGasabo,75*\nRubavu,–4\n")
    with wave.open("long.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(np.arange(8000) * np.pi / 8)).astype("<i2").tobytes())
    segments = [{"audio": "long.wav", "text": "do", "start": start, "end": start + 0.5} for start in (0, 0.5)]
    Path("segments.jsonl").write_text("\n".join(map(json.dumps, segments)))


def store(commit):
    Path("source").mkdir()
    for name in ["common.py", *(path.name for path in ROOT.glob("train_*.py"))]:
        Path("source", name).write_bytes(subprocess.check_output(["git", "show", f"{commit}:{name}"], cwd=ROOT))
    sys.path[:0] = [str(Path("source").resolve()), str(ROOT / "tests")]
    sys.dont_write_bytecode = True
    import kit

    write_inputs()
    kit.module("voxcpm").make_demo(Path("base"))
    for out, (name, flags) in RUNS.items():
        kit.run(name, flags, "--cache-dir cache --stop-at 2 --out", out)
        shutil.rmtree(Path(out, "logs"))
        shutil.rmtree(Path(out, "source"))
    shutil.rmtree("base")  # tests/drills/formats/1.tar.xz has the same one

    keys = {}
    for name in kit.TINY:
        kit.tiny(name, "scratch", "--cache-dir cache")
        logs = Path("scratch").rglob("train_log.jsonl")
        keys[name] = sorted({key for log in logs for record in kit.log(log.parent) for key in record})
        shutil.rmtree("scratch")
    Path("log_keys.json").write_text(json.dumps(keys))
    shutil.rmtree("cache")
    ARCHIVES.mkdir(exist_ok=True)
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz", "x:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    store(sys.argv[1])
