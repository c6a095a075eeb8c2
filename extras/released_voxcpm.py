"""Released names that train_voxcpm.py no longer uses. They can still be imported from it."""

import re
import tempfile
import wave
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common

if TYPE_CHECKING:
    import av

    import train_voxcpm as script
else:
    script = common._import_own("train_voxcpm")

SENTENCE_END = re.compile(
    r"""[。！？]+[」』）”]*\s*|(?<!\b[A-Z])(?<!Mr|Ms|Dr|St)(?<!Mrs)[.!?…؟।]+["'”’)]*\s+|\n\s*\n"""
)
deal = script.micro_batches
merge = script.export


def pack(layer: script.Linear) -> None:
    layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 10)
    layer.weight = None  # type: ignore[assignment]


def check_sounds(places: dict, faults: list[str], rate: int, spool: IO[bytes], workers: int) -> tuple:
    """Each sound's length and speech times; and the offset and size of each segment's samples in `spool`."""
    spooled = {}
    with tempfile.TemporaryDirectory() as folder:
        times = script._check_sounds(places, faults, rate, Path(folder), workers)
        for sound in places:
            if sound.end is not None:
                spooled[sound] = spool.tell(), spool.write(Path(folder, common.digest(sound)).read_bytes())
    return times, spooled


def read_differently(cfg: common.Config, config: common.Config) -> bool:
    """Whether the first release may have read these data sets otherwise: it knew no segments, and few encodings."""
    paths = [Path(path) for path in (cfg.train_manifest, cfg.val_manifest) if path]
    clips = [clip for path in paths for clip in script.read_manifest(path, cfg.encoding, config.v2)[0]]
    return any(isinstance(clip, script.Segment) or not clip.text.isascii() for clip in clips)


def accelerate_frozen(model: script.VoxCPM, device: common.Device) -> None:
    """Send the frozen layers' float32 matmuls to oneDNN, on an x86 CPU."""
    if script.onednn_is_faster(device) and not device.compiling:
        for layer in model.modules():
            if isinstance(layer, script.Linear):
                layer.linear_fn = frozen_linear


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.requires_grad or bias is not None or not x.numel():
        return F.linear(x, weight, bias)
    return FrozenMatmul.apply(x, weight)


class FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return torch.ops.mkldnn._linear_pointwise(grad, ctx.weight.T, None, "none", [], ""), None


def frame_format(frame: "av.AudioFrame") -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def write_wav(path: Path, wav_L: np.ndarray, rate: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as raw, wave.open(raw, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(to_pcm(wav_L).tobytes())


def to_pcm(wav_L: np.ndarray) -> np.ndarray:
    return np.clip(np.round(wav_L * 32768), -32768, 32767).astype("<i2")


def subtitles_in(folder: Path) -> list[Path]:
    return script.list_subtitles(folder, folder.stat().st_mtime_ns)
