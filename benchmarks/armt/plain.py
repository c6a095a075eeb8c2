"""ARMT's forward pass as the description reads, on the script's weights: the baseline for tests and speed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PAD = 3


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    q, k, v = (x.unflatten(2, (-1, 64)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2)


def plain_logits(model: Any, batch: Any, frozen: bool) -> Tensor:
    model.encoder.train(model.training and not frozen)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
        encoded = model.encoder(input_ids=batch.src_BS, attention_mask=batch.mask_BS, output_hidden_states=True)
    bridged, ids = model.bridge(rms_norm(encoded.last_hidden_state)), batch.tgt_BT[:, :-1]
    (B, T), fusion = ids.shape, model.fusion
    states = zip(fusion.norms, encoded.hidden_states[:-1], strict=True) if fusion else ()
    normed = [gain.weight * rms_norm(state) for gain, state in states]
    allowed = torch.cat([batch.mask_BS.new_ones(B, len(model.null)), batch.mask_BS], dim=1)[:, None, None]
    x = model.drop(model.emb(ids) * math.sqrt(bridged.shape[2]) + model.pos.weight[:T])
    for i, layer in enumerate(model.layers):
        memory = bridged
        if fusion:
            mixed = sum(share * state for share, state in zip(fusion.logits[i].softmax(0), normed, strict=True))
            memory = bridged + fusion.gamma[i] * fusion.wo(mixed)
        q, k, v = layer.qkv(layer.n1(x)).chunk(3, dim=2)
        x = x + layer.drop(layer.o1(attention(q, k, v, allowed.new_ones(T, T).tril())))
        k, v = layer.kv2(torch.cat([model.null.expand(B, -1, -1), memory], dim=1)).chunk(2, dim=2)
        x = x + layer.drop(layer.o2(attention(layer.q2(layer.n2(x)), k, v, allowed)))
        gate, up = layer.ffn.gate_up(layer.n3(x)).chunk(2, dim=2)
        x = x + layer.drop(layer.ffn.down(F.silu(gate) * up))
    return model.norm(x) @ model.emb.weight.T


def plain_loss(model: Any, batch: Any, smoothing: float, frozen: bool) -> tuple[Tensor, Tensor]:
    logits, targets = plain_logits(model, batch, frozen).flatten(0, 1), batch.tgt_BT[:, 1:].flatten()
    smoothed = F.cross_entropy(logits, targets, ignore_index=PAD, label_smoothing=smoothing)
    return smoothed, F.cross_entropy(logits, targets, ignore_index=PAD)
