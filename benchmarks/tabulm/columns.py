"""Column search: how often a column's nearest vector is its own other half.

    ./run benchmarks/one.py tabulm/columns TABLES METHOD...

Each table's rows are split at random into two halves, and each half's columns are shuffled. Every column of one half
is looked for by cosine among the other halves: of a pool of 50 tables, and of all the tables. Both directions count.
A METHOD is a run or an export; `tfidf`, of character 1- to 3-grams; or `minilm`, all-MiniLM-L6-v2 on the joined cells.
"""

import argparse
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_tabulm as script

POOL = 50
MAX_ROWS = 100  # of a table, drawn at random
Half = tuple[list[list[script.Cell]], list[int]]  # its rows, and which of the table's columns each of its own is


def halves(table: script.Table, keep_titles: bool) -> list[Half]:
    """Each half is typed on its own, as it would be in a file of its own."""
    rng = random.Random(table.name)
    header, *body = table.rows
    body = rng.sample(body, min(len(body), MAX_ROWS))
    result = []
    for rows in (body[0::2], body[1::2]):
        order = rng.sample(range(len(header)), len(header))
        columns = []
        for place, c in enumerate(order):
            title = header[c].text if keep_titles else ""
            cells = script.read_column([row[c].text for row in rows], table.facts["decimal_comma"], title.lower())
            columns.append([script.title_cell(title, place), *cells])
        result.append(([list(row) for row in zip(*columns, strict=True)], order))
    return result


def column_texts(some: list[Half]) -> list[str]:
    return [" ".join(row[c].text for row in rows).strip().lower() for rows, order in some for c in np.argsort(order)]


def tfidf(some: list[Half]) -> Tensor:
    """With logarithmic counts, as a sparse matrix."""
    texts = column_texts(some)
    counts = [Counter(text[i : i + n] for n in (1, 2, 3) for i in range(len(text) - n + 1)) for text in texts]
    documents = Counter(gram for grams in counts for gram in grams)
    numbers = {gram: number for number, gram in enumerate(documents)}
    places, values = [], []
    for row, grams in enumerate(counts):
        weights = [(1 + math.log(n)) * (1 + math.log(len(texts) / documents[gram])) for gram, n in grams.items()]
        length = math.hypot(*weights)
        places += [(row, numbers[gram]) for gram in grams]
        values += [weight / length for weight in weights]
    return torch.sparse_coo_tensor(torch.tensor(places).T, values, (len(texts), len(numbers)), check_invariants=True)


@torch.no_grad()
def minilm(some: list[Half]) -> Tensor:
    """Mean pooling over at most 256 tokens, as its model card gives it."""
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()
    texts = column_texts(some)
    vectors = torch.zeros(len(texts), model.config.hidden_size)
    for batch in torch.tensor(list(map(len, texts))).argsort().split(16):
        inputs = tokenizer(
            [texts[i] for i in batch], padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        vectors[batch] = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
    return F.normalize(vectors)


def tabulm(run: str, some: list[Half]) -> Tensor:
    encoder = script.load(run).encoder
    assert encoder
    vectors = [encoder.embed(rows).columns[np.argsort(order)] for rows, order in some]
    return F.normalize(torch.tensor(np.concatenate(vectors)))


def top_1(cosines_KK: Tensor) -> float:
    own_K = torch.arange(len(cosines_KK))
    return 50 * ((cosines_KK.argmax(0) == own_K).float().mean() + (cosines_KK.argmax(1) == own_K).float().mean()).item()


def measure(tables: list[script.Table], method: str, keep_titles: bool) -> tuple[float, float]:
    """Top-1 in percent: within each pool, and among all the tables."""
    pairs = [halves(table, keep_titles) for table in tables]
    some = [pair[side] for side in (0, 1) for pair in pairs]
    vectors = (
        {"tfidf": tfidf, "minilm": minilm}[method](some) if method in ("tfidf", "minilm") else tabulm(method, some)
    )
    K = len(vectors) // 2
    first, second = (vectors.index_select(0, numbers) for numbers in torch.arange(2 * K).split(K))
    cosines_KK = torch.cat(
        [first @ second.index_select(0, block).to_dense().T for block in torch.arange(K).split(256)], 1
    )
    pools = max(1, round(len(tables) / POOL))
    pool_K = torch.tensor([t * pools // len(tables) for t, table in enumerate(tables) for _ in table.rows[0]])
    return top_1(cosines_KK.masked_fill(pool_K[:, None] != pool_K, -1)), top_1(cosines_KK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--keep-titles", action="store_true", help="without this, the titles are blanked")
    args = parser.parse_args()
    cfg = script.parse_args(["--csv-dir", str(args.tables)])
    tables = [table for table in script.read_tables(script.table_files(args.tables), cfg) if len(table.rows) > 2]
    random.Random(0).shuffle(tables)
    print(f"{len(tables)} tables, {sum(len(table.rows[0]) for table in tables):,} columns")
    for method in args.methods:
        in_pool, in_all = measure(tables, method, args.keep_titles)
        print(f"{method}: top-1 {in_pool:.1f}% in a pool, {in_all:.1f}% among all", flush=True)


if __name__ == "__main__":
    main()
