"""Prints the device's name, its measured matrix-product rate at each precision, and its published peak if known.

python benchmarks/hardware.py cpu|cuda auto|fp32|bf16|fp16
"""

import json
import os
import sys
import time

import torch
from timing import ROOT  # noqa: F401  (puts the scripts on the path)

import common

PEAK_TFLOPS = {  # dense 16-bit products, from the makers' data sheets, by the whole name: variants differ
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
}


def matmul_flops_s(device: common.Device) -> float:
    """The best of a dozen large products."""
    side, times = 8192 if device.type == "cuda" else 2048, []
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[device.precision]
    if dtype != torch.float32 and device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported():
        side = 256  # emulated, and very slow
    square = torch.randn(side, side, device=device.torch, dtype=dtype)
    for _ in range(12):
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


@common.user_errors("nothing: the device is full")
def main(device_type: str, precision: str) -> None:
    def device(precision: str) -> common.Device:
        return common.Device(common.Config(device=device_type, precision=precision, compile="off", seed=0))

    precisions = ["fp32", "auto"] if (device_type, precision) == ("cpu", "auto") else [precision]
    rates = {each.precision: matmul_flops_s(each) for each in map(device, precisions)}
    name = torch.cuda.get_device_name() if device_type == "cuda" else f"{os.cpu_count()} CPU cores"
    peak = PEAK_TFLOPS[name] * 1e12 if name in PEAK_TFLOPS else None
    print(json.dumps({"name": name, "flops_s": rates, "peak_flops_s": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
