"""Released names that train_riemann.py no longer uses. They can still be imported from it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import common
from common import Config, Json

if TYPE_CHECKING:
    import train_riemann as script
else:
    script = common._import_own("train_riemann")

SLICE = 1000  # rows of the head at a time, so that their logits stay in a CPU's cache
deal = script.micro_batches


def load_corpus(cfg: Config, files: list[Path], tokenizer: script.Tokenizer) -> tuple[np.ndarray, int]:
    tokens, facts = script.encode_files(cfg, script.data_path(cfg), files, tokenizer)
    return tokens, facts["checksum"]


def in_groups(texts: Iterable[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    """Groups of about half a million bytes. A tokenizer needs over 100 times that, so this bounds its memory."""
    group = []
    size = 0
    for item in texts:
        group.append(item)
        size += len(item[0].encode()) + 10
        if size > 1 << 19:
            yield group
            group = []
            size = 0
    yield group


def _cut_as_released(ids: list[int], T: int, padding: int) -> list[list[int]]:
    """Earlier releases cut a long conversation every T ids. A run that began so keeps its rows."""
    parts = [ids[start : start + T] for start in range(0, len(ids), T)]
    return [part + [padding] * (T - len(part)) for part in parts if max(part[1:], default=-1) >= 0]


def accumulate(
    cfg: Config, run: common.Run, model: script.Riemann, thread: script.CpuThread | None, batches: list[Tensor]
) -> Tensor:
    """The forward and backward passes of one step. Returns this rank's part of the loss."""
    losses = script._forward_and_backward(cfg, run, model, thread, batches)
    return losses.get("loss", torch.zeros((), device=run.device.torch))


def read_differently(cfg: Config, files: list[Path], tokenizer: script.Tokenizer) -> bool:
    """Whether an earlier READER may have encoded this data otherwise."""
    if tokenizer.wrong_eos is not None or cfg.multimodal_data:
        return True
    return any(
        path.suffix.lower() in (".gz", ".ndjson", ".parquet") or not common.detect_encoding(path).startswith("utf")
        for path in files
    )


def accelerate(model: script.Riemann, generator: torch.Generator | None = None, sharded: bool = False) -> None:
    """Make dropout draw from `generator`. The model calls its CPU kernels by itself."""
    for layer in model.modules():
        if isinstance(layer, script.Layer):
            layer.dropout_fn = functools.partial(script.fast_dropout, generator=generator)
            layer.attention_fn = functools.partial(script.blocked_attention, generator=generator)


def make_gradients(model: script.Riemann, set_to_none: bool = True) -> None:
    """Like zero_grad, but the two largest gradients stay as zeros, which the backward pass adds into."""
    for p in model.parameters():
        if p.requires_grad and (p is model.word_embeddings.weight or p is model.lm_head.weight):
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.zero_()
        else:
            p.grad = None


def use_sparse_gradient(table: nn.Embedding, _: object) -> None:
    """A forward pre-hook. If a dense gradient is there already, only the rows in use are added to it."""
    table.sparse = table.weight.grad is not None


class CallRecorder(torch.overrides.TorchFunctionMode):
    """Lists the PyTorch calls that are made inside it, with the shapes of their tensors and their other arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: Json | None = None) -> object:
        kwargs = kwargs or {}
        self.calls.append((func, [getattr(value, "shape", value) for value in (*args, *kwargs.values())]))
        return func(*args, **kwargs)


@torch.no_grad()
def has_stock_loss(head: script.Head) -> bool:
    """Whether the head makes the same calls as the stock one, on one batch of zeros."""
    x_NC = torch.zeros(2, head.in_features)
    targets_N = torch.zeros(2, dtype=torch.int64)
    with torch.random.fork_rng([]), CallRecorder() as actual:
        head(x_NC, targets_N)
    with CallRecorder() as stock:
        F.cross_entropy(script.fast_linear(head, x_NC).float(), targets_N)
    return actual.calls == stock.calls


def sliced_head(head: script.Head, x_NC: Tensor, targets_N: Tensor | None = None) -> Tensor:
    if targets_N is None or not script.cpu_fast_path(x_NC):
        return type(head).forward(head, x_NC, targets_N)
    is_target_N = targets_N != script.NO_LOSS
    return SlicedHeadLoss.apply(x_NC[is_target_N], head.weight, targets_N[is_target_N])


class SlicedHeadLoss(torch.autograd.Function):
    """The head and its mean cross-entropy, by slices of the vocabulary."""

    @staticmethod
    def forward(ctx: Any, x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor) -> Tensor:
        slices = [script.matmul(x_NC, part_VC) for part_VC in weight_VC.split(SLICE)]
        log_total_N1 = torch.stack([logits_NV.logsumexp(1) for logits_NV in slices]).logsumexp(0)[:, None]
        ctx.save_for_backward(x_NC, weight_VC, targets_N, log_total_N1, *slices)
        target_logits_N = (x_NC * weight_VC[targets_N]).sum(1)
        return (log_total_N1[:, 0] - target_logits_N).mean()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        x_NC, weight_VC, targets_N, log_total_N1, *slices = ctx.saved_tensors
        scaled_CN = (x_NC * (grad / len(x_NC))).T.contiguous()
        grad_NC = -weight_VC[targets_N]
        grad_VC = torch.zeros_like(weight_VC).index_add_(0, targets_N, -scaled_CN.T)
        for logits_NV, part_VC, grad_part_VC in zip(slices, weight_VC.split(SLICE), grad_VC.split(SLICE), strict=True):
            probs_NV = logits_NV.sub_(log_total_N1).exp_()
            grad_NC += script.matmul(probs_NV, part_VC.T)
            grad_part_VC += script.matmul(scaled_CN, probs_NV.T).T
        return grad_NC * (grad / len(x_NC)), grad_VC, None
