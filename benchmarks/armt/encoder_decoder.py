"""transformers' EncoderDecoderModel on the preset's encoder, trained until a deadline. Prints its translations.

    python benchmarks/armt/encoder_decoder.py PREPARED FOLDER SETTING SECONDS

It gets ARMT's prepared data, batches and precision, and a new decoder of ARMT's size. A decoder copied from the
encoder, as in transformers' tutorial, would spend nearly all of the time on its 250,000 output rows.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import timing  # noqa: F401  (puts the scripts on the path)
import torch
import transformers

import train_armt as script

SETTINGS = {  # the decoder's learning rate, and the encoder's
    "frozen encoder": (1e-3, 0.0),
    "trained encoder": (1e-3, 1e-4),
}
WARMUP = 100


def build(cfg: script.Config, vocab: int) -> Any:
    no_dropout: script.Json = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    encoder = transformers.AutoModel.from_pretrained(cfg.encoder, num_hidden_layers=cfg.enc_layers, **no_dropout)
    C = encoder.config.hidden_size
    sizes = dict(vocab_size=vocab, hidden_size=C, intermediate_size=3 * cfg.ffn // 2, num_attention_heads=C // 64)
    roles = dict(is_decoder=True, add_cross_attention=True, pad_token_id=script.PAD)
    config: Any = transformers.AutoConfig.for_model(
        "bert", num_hidden_layers=cfg.dec_layers, **sizes, **roles, **no_dropout
    )
    return transformers.EncoderDecoderModel(encoder=encoder, decoder=transformers.BertLMHeadModel(config))


def main(prepared: str, folder: Path, setting: str, seconds: float) -> None:
    began = time.perf_counter()
    cfg = script.parse_args(["--preset", "laptop", "--data", prepared])
    device = script.Device(cfg)
    source = script.SourceSide(cfg, None)
    target = script.open_target(cfg, source)
    corpora, weights = script.open_corpora(cfg, source, script.read_dev(cfg.data, target))
    sampler = script.Sampler(corpora, weights, cfg.seed, cfg.max_tokens, cfg.pool)

    model = build(cfg, len(target.ids)).train()
    rates = SETTINGS[setting]
    model.encoder.requires_grad_(rates[1] > 0)
    model.encoder.get_input_embeddings().requires_grad_(False)
    groups = [{"params": part.parameters()} for part in (model.decoder, model.encoder)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    step = 0
    while (left := 1 - (time.perf_counter() - began) / seconds) > 0:
        step += 1
        for group, lr in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = lr * min(step / WARMUP, 1) * left
        batch = script.fetch_batch(next(sampler), corpora, source, target, device, False)
        with device.autocast():
            logits = model(batch.src_BS, batch.mask_BS, decoder_input_ids=batch.tgt_BT[:, :-1], use_cache=False).logits
        options: script.Json = dict(ignore_index=script.PAD, label_smoothing=0.1)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch.tgt_BT[:, 1:].flatten(), **options)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    special = dict(decoder_start_token_id=script.BOS, eos_token_id=script.EOS, pad_token_id=script.PAD)
    results: script.Json = {"steps": step}
    for split in ("dev", "test"):
        srcs = source.encode((folder / f"{split}.ja").read_text().splitlines(), join_cjk=True)
        results[split] = texts = [""] * len(srcs)
        for numbers in script.by_length(srcs, 1024):
            batch = script.collate([srcs[i] for i in numbers], [[script.BOS]], source, target, device)
            longest = min(cfg.max_tgt, 3 * batch.src_BS.shape[1] + 10)
            with device.autocast():
                found = model.generate(batch.src_BS, attention_mask=batch.mask_BS, max_length=longest, **special)
            for i, ids in zip(numbers, found.tolist(), strict=True):
                texts[i] = target.decode(ids)
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], float(sys.argv[4]))
