"""nanoGPT's CPU recipe, written as a stock GPT, on a text's bytes or on tokens. Prints the whole last tenth's loss.

python benchmarks/chargclm/nanogpt.py TEXT|tokens.bin SEED PRECISION [LR]
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, 2))
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, p in self.named_parameters():
            if p.ndim == 2:
                nn.init.normal_(p, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.body(self.tokens(windows[:, :-1]) + self.positions.weight) @ self.tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def main(path: Path, seed: int, precision: str, lr: float) -> None:
    torch.manual_seed(seed)
    if path.suffix == ".bin":  # from the cache of train_riemann.py
        ids = np.fromfile(path, np.uint16).astype(np.int64)
    else:
        _, ids = np.unique(np.frombuffer(path.read_bytes(), np.uint8), return_inverse=True)
    train, held_out = torch.from_numpy(ids).tensor_split([int(0.9 * len(ids))])
    model = GPT(int(ids.max()) + 1)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    windows, losses = train.unfold(0, CONTEXT + 1, 1), []
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = lr * ((step + 1) / (WARMUP + 1) if step < WARMUP else 0.1 + 0.9 * cosine)
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = model(windows[torch.randint(len(windows), (BATCH,))])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) % 50 == 0:
            print(f"step {step + 1} | loss {np.mean(losses[-50:]):.4f}", file=sys.stderr)
    with torch.no_grad():
        windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)
        nats = sum(model(part).item() * len(part) for part in windows.split(32))
    print(json.dumps({"val_loss": nats / len(windows)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], float(sys.argv[4]) if sys.argv[4:] else 1e-3)
