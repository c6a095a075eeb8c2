"""TabuLM as described, on the script's own weights: tier 1 on every word, padded batches, LAMB by tensor."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from train_tabulm import AFFIXES, AFSET, CEL, COLUMN, FIELDS, MSK, POS, ROW, STEM, TYPE


def bucket(i: int, j: int) -> int:
    if i == 0 or j == 0:
        return 16 if i == 0 else 32
    a = abs(j - i)
    return (a if a < 8 else min(15, 8 + math.floor(2 * math.log2(a / 8)))) + 16 * (j > i)  # 8 / ln 16 is 2 / ln 2


def layers(stack: Any, x: Tensor, bias: Tensor) -> Tensor:
    for layer in stack:
        rate = layer.dropout * layer.training
        q, k, v = (part.unflatten(2, (layer.heads, -1)).transpose(1, 2) for part in layer.qkv(x).chunk(3, dim=2))
        mixed = F.scaled_dot_product_attention(q, k, v, bias, rate).transpose(1, 2).flatten(2)
        x = layer.norm1(x + F.dropout(layer.out(mixed), rate))
        x = layer.norm2(x + F.dropout(layer.down(F.dropout(F.gelu(layer.up(x)), rate)), rate))
    return x


def embed_words(model: Any, words: Tensor) -> Tensor:
    cfg, affixes = model.cfg, words[:, AFFIXES][:, : int((words[:, AFFIXES] > 0).sum(1).max())]
    slots = [table(words[:, POS if i < cfg.pos else STEM]) for i, table in enumerate(model.slots)]
    slots += [model.afsets(words[:, AFSET])] * cfg.use_afsets
    K, padded = len(slots), F.pad(affixes == 0, (len(slots), 0))
    x = torch.cat([*(slot[:, None] for slot in slots), model.affixes(affixes)], dim=1)
    x = layers(model.tier1, x, torch.where(padded, -1e9, 0.0)[:, None, None])
    return torch.cat([x[:, :K].flatten(1), *[(x * ~padded[:, :, None])[:, K:].sum(1)] * cfg.use_affix_bow], dim=1)


def offsets_and_lengths(x: Tensor) -> Tensor:
    result = torch.zeros(2, *x.shape[:2], dtype=torch.long)
    for b, t in (x[..., STEM] == CEL).nonzero().tolist():
        length = int((x[b, :, [ROW, COLUMN]] == x[b, t, [ROW, COLUMN]]).all(1).sum())
        result[0, b, t : t + length] = torch.arange(length)
        result[1, b, t : t + length] = length
    return result


def plain_states(model: Any, x: Tensor) -> Tensor:
    cfg, (B, T, _), H = model.cfg, x.shape, model.cfg.seq_tr_nhead
    pos, row, column = x[..., POS], x[..., ROW], x[..., COLUMN]
    states = model.stems(x[..., STEM])
    if cfg.use_morpho_encoder:
        states = torch.cat([embed_words(model, x.flatten(0, 1)).view(B, T, -1), states], dim=2)
    if not cfg.no_tabular_emb:
        states = states + model.rows(row) + model.columns(column) + model.types(x[..., TYPE])
        if cfg.copy_prior:
            offsets, lengths = offsets_and_lengths(x)
            states = states + model.offsets(offsets) + model.lengths(lengths)

    i, j = torch.meshgrid(torch.arange(T), torch.arange(T), indexing="ij")
    p = model.position_norm(model.positions.weight)
    u, v = (part(p).view(len(p), H, -1) for part in (model.position_u, model.position_v))
    A = torch.einsum("ahd,bhd->hab", u, v) / math.sqrt(2 * u.shape[2])
    bias = torch.where(i == 0, A[:, :1, :1], torch.where(j == 0, A[:, 1:2, 1:2], A[:, 1 : T + 1, 1 : T + 1]))[None]
    if cfg.use_tupe_rel:
        buckets = torch.tensor([[bucket(a, b) for b in range(T)] for a in range(T)])
        bias = bias + model.rel_bias(buckets).permute(2, 0, 1)
    if cfg.use_pos_aware_rel:
        near = ((i - j).abs() <= 5) & (i != j) & (i > 0) & (j > 0)
        index = (pos[:, :, None] * model.tags + pos[:, None]) * 11 + (j - i + 5).clamp(0, 10)
        bias = bias + model.pos_bias(index).permute(0, 3, 1, 2) * near
    if not cfg.no_bias:
        r, c, g = model.tab_bias.view(3, H, 1, 1)
        for scalar, ids in ((r, row), (c, column)):
            bias = bias + scalar * ((ids[:, :, None] == ids[:, None]) & (ids[:, None] > 0))[:, None]
        bias = bias + g * ((row[:, :, None] == 1) | (row[:, None] == 1))[:, None]
        if cfg.copy_prior:
            copyable = (column[:, :, None] == column[:, None]) & ((x[..., STEM] != MSK) & (row > 1))[:, None]
            for scalar, ids in zip(model.copy_bias.view(2, H, 1, 1), offsets_and_lengths(x), strict=True):
                bias = bias + scalar * (copyable & (ids[:, :, None] == ids[:, None]))[:, None]
    return layers(model.tier2, states, bias + torch.where(pos == 0, -math.inf, 0.0)[:, None, None])


def plain_losses(model: Any, sequences: list[np.ndarray]) -> Tensor:
    x = torch.nn.utils.rnn.pad_sequence([torch.tensor(each, dtype=torch.long) for each in sequences], batch_first=True)
    states = plain_states(model, x)
    true = x[..., FIELDS:]
    word = x[..., -3] > 0
    cell = x[..., -2] > 0
    label = x[..., -1]

    def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum") / max(1, len(targets))

    affixed = word & (true[..., AFFIXES] > 0).any(2)
    log_p = model.affix_head(states[affixed], model.affixes).log_softmax(1)
    wanted = F.one_hot(true[affixed][:, AFFIXES], log_p.shape[1])[..., 1:].amax(1)  # each affix once, and no padding
    wanted = wanted / wanted.sum(1, keepdim=True)
    affix = (wanted.xlogy(wanted) - wanted * log_p[:, 1:]).sum() / max(1, len(log_p))
    stem, mcr = (mean_loss(model.stem_head(states[at], model.stems), true[at][:, STEM]) for at in (word, cell))
    afset = 0 * stem
    if model.cfg.use_afsets:
        afset = mean_loss(model.afset_head(states[word], model.afsets), true[word][:, AFSET])
    ctp = mean_loss(model.type_head(states[label > 0]), label[label > 0] - 1)
    return torch.stack([stem, afset, affix * model.cfg.predict_affixes, mcr, ctp])


@torch.no_grad()
def plain_lamb(model: Any, state: dict[Tensor, Any], lr: float, wd: float) -> None:
    for w in model.parameters():
        if w.grad is not None:
            m, v = state[w] = state.get(w) or (torch.zeros_like(w), torch.zeros_like(w))
            u = m.mul_(0.9).add_(w.grad, alpha=0.1) / (v.mul_(0.98).addcmul_(w.grad, w.grad, value=0.02).sqrt() + 1e-6)
            trust = 1.0
            if w.ndim > 1:
                size, length = float(w.norm()), float(u.add_(w, alpha=wd).norm())
                trust = min(size, 10) / length if size and length else 1.0
            w.add_(u, alpha=-lr * trust)
