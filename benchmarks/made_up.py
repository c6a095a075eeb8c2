"""Made-up text, for the benchmarks in which only its amount matters."""

import random
from pathlib import Path


def sentences(count: int, vocab: int, seed: int = 0) -> list[str]:
    """Each has 10 to 40 words. The words are numbers below `vocab`."""
    rng = random.Random(seed)
    return [" ".join(map(str, rng.choices(range(4, vocab), k=rng.randint(10, 40)))) for _ in range(count)]


def write_tokenizer(folder: Path, vocab: int) -> None:
    """One token for each of those words."""
    import tokenizers

    words = ["<|endoftext|>", *map(str, range(1, vocab))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
