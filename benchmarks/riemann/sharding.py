"""Peak memory of each rank with --fsdp: stage 1 with a small vocabulary, two short steps on the CPU."""

import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from timing import ROOT, python

FLAGS = "--demo --multimodal 0 --stage stage1 --seq-len 8 --batch-size 1 --grad-accum 1 --max-steps 2 --val-frac 0"


def peak(rank: int, world: int, port: int, out: str) -> float:
    place = f"RANK={rank}", f"WORLD_SIZE={world}", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}", "OMP_NUM_THREADS=1"
    command = sys.executable, ROOT / "train_riemann.py", *FLAGS.split(), "--fsdp", "--stop-at", 2, "--out", out
    return python(*place, *command, "--device", "cpu", executable="env").peak_gib


for world in (1, 2, 4):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(world) as pool:
        jobs = [pool.submit(peak, rank, world, port, out) for rank in range(world)]
        print(f"{world} rank(s), peak GiB:", *(f"{job.result():.2f}" for job in jobs), flush=True)
