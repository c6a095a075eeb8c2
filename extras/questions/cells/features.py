"""What the cell head is told of a table, and of how a question matches it.

Shapes: T a question's words, Q cells (column by column), R rows, K columns, M a table's words, F features
"""

import itertools

import numpy as np

from ..protocols import DATE, NUMERIC, TEXT, Cell
from ..tables import Question, Table, data_rows, per_table
from ..words import STOP_WORDS, cell_numbers
from .words import find_names, match_keys, match_words, question_numbers

Features = dict[str, np.ndarray]  # a stored model depends on their order
# The kinds of link to a question's word: a cell has it; a title has it; a cell's number is above, equal to or below it.
LINKS = 5
COMPARED_NUMBERS = 4  # of a question
NUMERIC_SHARE = 0.4  # a column with a larger fraction of numbers is sorted by them
DISTINCT_SHARE = 0.6  # a column with a larger fraction of distinct texts can name the rows
MAX_LOG, TYPICAL_LOG = 20, 8  # of a cell's number

# The phrases for each direction, and whether the limit itself counts. An edit changes what stored models answer.
DIRECTIONS = {
    (1, False): "higher|larger|more|greater|bigger|longer|highest|largest|most|greatest|biggest|top|maximum|longest"
    "|above|over|more than|greater than|higher than|larger than|exceeding"
    "|nyinshi|nini|iri hejuru|benshi|byinshi|hejuru ya|irenze|iruta|isumba",
    (-1, False): "lower|smaller|less|fewer|shorter|lowest|smallest|least|fewest|minimum|shortest"
    "|below|under|less than|fewer than|lower than|smaller than"
    "|nke|ntoya|nto|iri hasi|bake|bike|munsi ya|itageze kuri|hasi ya",
    (1, True): "at least|no less than|no fewer than|nibura|byibuze",
    (-1, True): "at most|no more than|up to|itarenze",
}


def question_direction(words: list[str]) -> tuple[int, bool]:
    """1 for up, -1 for down, or 0; and whether the limit itself counts. By the longest phrase of DIRECTIONS."""
    text = f" {' '.join(words)} "
    found = [(0, 0, False)]
    for (sign, or_equal), phrases in DIRECTIONS.items():
        found += [(len(phrase), sign, or_equal) for phrase in phrases.split("|") if f" {phrase} " in text]
    _, sign, or_equal = max(found)
    return sign, or_equal


def is_year(numbers: np.ndarray) -> np.ndarray:
    return (numbers > 1700) & (numbers < 2100)


def stack_features(shape: tuple[int, ...], *features: np.ndarray | float) -> np.ndarray:
    """The features side by side, each broadcast to the shape, which is then flattened."""
    stacked = np.empty((len(features), *shape), np.float16)
    for i, feature in enumerate(features):
        stacked[i] = feature
    return stacked.reshape(len(features), -1).T


def is_greatest(values: np.ndarray, axis: int | None) -> np.ndarray:
    return values == np.fmax.reduce(values, axis, keepdims=True)  # fmax passes over NaN


class Grid:
    """What the cell head is told of a table, whatever the question."""

    def __init__(self, table: Table) -> None:
        columns = list(zip(*table.rows[1:], strict=True))
        cells = list(itertools.chain(*columns))
        self.shape = K, R = len(columns), len(columns[0])
        self.is_data_R = np.isin(np.arange(1, R + 1), data_rows(table))
        numbers_Q3 = np.array([cell_numbers(table, cell) for cell in cells])
        self.number_KR, order_KR, margin_KR = numbers_Q3.T.reshape(3, K, R)
        self.is_null_KR = np.array([cell.is_null for cell in cells]).reshape(K, R)
        self.order_KR = np.where(self.is_data_R, order_KR, np.nan)  # a total is never the highest
        texts = [cell.plain for cell in cells]
        ids = {text: i for i, text in enumerate(sorted(set(texts)))}
        self.text_KR = np.array([ids[text] for text in texts]).reshape(K, R)  # in alphabetical order

        # The words of the cells, and after them those of the titles.
        self.words = [match_words(cell.text) for cell in [*cells, *table.rows[0]]]
        content = [[word for word in words if word not in STOP_WORDS] or words for words in self.words]
        self.lengths = np.array(list(map(len, content)))
        self.owner_M = np.repeat(np.arange(len(content)), self.lengths)
        keys = [match_keys(table.reader, word) for words in content for word in words]
        self.keys_3M = np.array(keys).reshape(-1, 3).T

        self.sort_cells()
        self.features_QF = self.describe_cells(cells, margin_KR)

    def sort_cells(self) -> None:
        """Sort each column: by number where it has mostly numbers, else by text. Cells that have none come last.

        Then each cell's smaller, equal and larger cells are runs of `sorted_Q`, whose four edges are in `edges_Q4`.
        """
        K, R = self.shape
        is_numeric_K1 = np.isfinite(self.order_KR).mean(1, keepdims=True) > NUMERIC_SHARE
        key_KR = np.where(is_numeric_K1, self.order_KR, np.where(self.is_data_R, self.text_KR, np.nan))
        sorted_KR = np.argsort(key_KR, axis=1, kind="stable")
        edges_KR4 = np.zeros((K, R, 4), int)
        for keys_R, order_R, edges_R4 in zip(key_KR, sorted_KR, edges_KR4, strict=True):
            edges_R4[:, 1] = np.searchsorted(keys_R[order_R], keys_R, "left")
            edges_R4[:, 2] = np.searchsorted(keys_R[order_R], keys_R, "right")
            edges_R4[:, 3] = np.isfinite(keys_R).sum()
            edges_R4[np.isnan(keys_R)] = 0
        starts_K1 = R * np.arange(K)[:, None]
        self.sorted_Q = (sorted_KR + starts_K1).ravel()
        self.edges_Q4 = (edges_KR4 + starts_K1[..., None]).reshape(-1, 4)

    def describe_cells(self, cells: list[Cell], margin_KR: np.ndarray) -> np.ndarray:
        K, R = self.shape
        row_R = np.arange(R)
        column_K1 = np.arange(K)[:, None]
        first_row, last_row = np.flatnonzero(self.is_data_R)[[0, -1]]
        type_KR = np.array([cell.type for cell in cells]).reshape(K, R)
        is_numeric_KR, is_date_KR, is_text_KR = (type_KR == kind for kind in (NUMERIC, DATE, TEXT))
        has_number_KR = np.isfinite(self.number_KR)
        amount_KR = np.where(is_numeric_KR, self.number_KR, np.nan)
        smaller_KR, equal_KR, larger_KR = np.diff(self.edges_Q4).T.reshape(3, K, R)
        change_KR = np.sign(np.nan_to_num(np.diff(self.order_KR, prepend=np.nan)))
        in_column_KR = self.text_KR * K + column_K1
        _, firsts, which, counts = np.unique(in_column_KR, return_index=True, return_inverse=True, return_counts=True)
        repeats_KR = np.where(self.is_null_KR | ~self.is_data_R, np.nan, counts[which])
        is_first_KR = firsts[which] == column_K1 * R + row_R
        features: Features = dict(
            # What it is.
            is_numeric=is_numeric_KR,
            is_date=is_date_KR,
            is_text=is_text_KR,
            is_null=self.is_null_KR,
            has_number=has_number_KR,
            is_year=is_year(self.number_KR),
            is_zero=self.number_KR == 0,
            is_one=self.number_KR == 1,
            magnitude=np.log1p(np.nan_to_num(abs(self.number_KR))).clip(max=MAX_LOG) / TYPICAL_LOG,
            length=np.log1p(self.lengths[:-K].reshape(K, R)) / 2,
            margin_sign=np.sign(np.nan_to_num(margin_KR)),
            is_draw=margin_KR == 0,
            # Where it is.
            in_first_row=row_R == first_row,
            in_last_row=row_R == last_row,
            row_position=row_R / R,
            in_totals=~self.is_data_R,
            in_first_column=column_K1 == 0,
            in_second_column=column_K1 == 1,
            in_last_column=column_K1 == K - 1,
            # How it compares with its column, and with its row.
            quantile=smaller_KR / np.maximum(1, smaller_KR + larger_KR),
            is_column_max=is_greatest(self.order_KR, 1),
            is_column_min=is_greatest(-self.order_KR, 1),
            has_widest_margin=is_greatest(abs(margin_KR), 1),
            has_narrowest_margin=is_greatest(-abs(margin_KR), 1),
            is_commonest=is_greatest(repeats_KR, 1) & (repeats_KR > 1),
            is_rarest=is_greatest(-repeats_KR, 1),
            is_unique=repeats_KR == 1,
            frequency=equal_KR / R,
            is_first_occurrence=is_first_KR,
            change_from_above=change_KR,
            repeats_above=np.diff(self.text_KR, prepend=-1) == 0,
            is_row_max=is_greatest(amount_KR, 0),
            is_row_min=is_greatest(-amount_KR, 0),
            # What its column is like.
            column_distinct_share=is_first_KR.mean(1, keepdims=True),
            column_number_share=has_number_KR.mean(1, keepdims=True),
            column_trend=change_KR.mean(1, keepdims=True),
            column_names_rows=column_K1 == np.argmax((is_first_KR & ~has_number_KR).mean(1) > DISTINCT_SHARE),
        )
        return stack_features(self.shape, *features.values())


grid_of = per_table(Grid)


class Matches:
    """What the cell head is told of how a question's words match a table."""

    def __init__(self, question: Question) -> None:
        grid = grid_of(question.table)
        K, R = grid.shape
        Q = K * R
        self.words = words = match_words(question.text) or ("?",)
        T = len(words)

        # For each of the three keys: the fraction of each cell's and each title's words that are in the question.
        keys_3T = np.array([match_keys(question.table.reader, word) for word in words]).T
        hits_3MT = grid.keys_3M[:, :, None] == keys_3T[:, None]
        hits_3MT[2] &= np.array([word not in STOP_WORDS for word in words])
        counts = np.array([np.bincount(grid.owner_M, hits_MT.any(1), Q + K) for hits_MT in hits_3MT])
        shares = counts / np.maximum(1, grid.lengths)
        is_named, is_named_T = find_names(words, grid.words, np.flatnonzero(shares[0] == 1))
        strength = np.where(counts[1] > 0, counts[1] * shares[1] + is_named, np.nan)
        self.share_KR = shares[1, :Q].reshape(K, R)
        strength_KR = strength[:Q].reshape(K, R)
        self.is_best_KR = is_greatest(strength_KR, 1)

        # How each cell compares with the question's numbers, and with the row that matches best.
        number_T = question_numbers(words, question.table)
        numbered = np.flatnonzero(np.isfinite(number_T))[:COMPARED_NUMBERS]
        gap_QT = grid.number_KR.reshape(Q, 1) - number_T[numbered]
        relations_3QT = np.array([gap_QT > 0, gap_QT == 0, gap_QT < 0])
        self.relations_3KR = relations_3QT.any(2).reshape(3, K, R)
        row_strength_R = np.nansum(strength_KR / np.sqrt(self.is_best_KR.sum(1, keepdims=True).clip(1)), axis=0)
        best = int(row_strength_R.argmax())
        has_best = row_strength_R[best] > 0

        # Which cells lie in the question's direction: furthest of all, furthest of the rows that it names (as in
        # "X or Y?"), or beyond its number. A whole row is told the result in the column whose title matches best.
        sign, or_equal = question_direction([word for t, word in enumerate(words) if not is_named_T[0, t]])
        is_named_KR = is_named[:Q].reshape(K, R)
        is_option_R = is_named_KR[is_named_KR.sum(1) > 1].any(0)
        directed_KR = (sign or np.nan) * grid.order_KR
        above_KR, equal_KR, below_KR = self.relations_3KR
        is_furthest_KR = is_greatest(directed_KR, 1)
        is_further_option_KR = is_greatest(np.where(is_option_R, directed_KR, np.nan), 1)
        is_beyond_KR = (above_KR & (sign > 0)) | (below_KR & (sign < 0)) | (equal_KR & or_equal)
        is_asked_K = is_greatest(np.where(np.isfinite(grid.order_KR).any(1), strength[Q:], np.nan), None)

        cell_features: Features = dict(
            # How much of the cell the question has.
            word_share=shares[0, :Q].reshape(K, R),
            stem_share=self.share_KR,
            prefix_share=shares[2, :Q].reshape(K, R),
            stems_shared=np.log1p(counts[1, :Q]).reshape(K, R),
            is_named=is_named_KR,
            row_is_option=is_option_R,
            # How it lies in the question's direction.
            is_furthest=is_furthest_KR,
            is_further_option=is_further_option_KR,
            is_beyond=is_beyond_KR,
            row_is_furthest=is_furthest_KR[is_asked_K].any(0),
            row_is_further_option=is_further_option_KR[is_asked_K].any(0),
            row_is_beyond=is_beyond_KR[is_asked_K].any(0),
            # How it compares with other matches, with the question's numbers, and with the best row.
            is_best_in_column=self.is_best_KR,
            is_best_in_table=is_greatest(strength_KR, None),
            is_above_number=above_KR,
            equals_number=equal_KR,
            is_below_number=below_KR,
            in_best_row=has_best * (row_strength_R == row_strength_R[best]),
            side_of_best_row=has_best * np.sign(np.arange(R) - best),
            order_against_best_row=has_best * np.sign(np.nan_to_num(grid.order_KR - grid.order_KR[:, best, None])),
            equals_best_row=has_best * (grid.text_KR == grid.text_KR[:, best, None]),
            # How its column matches.
            title_word_share=shares[0, Q:, None],
            title_stem_share=shares[1, Q:, None],
            title_prefix_share=shares[2, Q:, None],
            title_is_named=is_named[Q:, None],
            title_is_best=is_greatest(strength[Q:, None], None),
            column_best_share=self.share_KR.max(1, keepdims=True),
        )
        self.features_QF = stack_features((K, R), *cell_features.values())

        # Each link is a cell (or Q + a title's column), a word of the question, a kind, and a weight.
        table_words, question_words = np.nonzero(hits_3MT[1])
        owners = grid.owner_M[table_words]
        relation, compared, which = np.nonzero(relations_3QT)
        self.link_owners = np.concatenate([owners, compared])
        word_slots = LINKS * question_words + (owners >= Q)
        self.link_slots = np.concatenate([word_slots, LINKS * numbered[which] + 2 + relation])
        self.link_weights = np.concatenate([1 / grid.lengths[owners], np.ones(len(compared))]).astype(np.float32)

        best_shares_2T = np.zeros((2, T))
        np.maximum.at(best_shares_2T, ((owners >= Q).astype(int), question_words), shares[1, owners])
        word_features: Features = dict(
            best_cell_share=best_shares_2T[0],
            best_title_share=best_shares_2T[1],
            in_name=is_named_T[0],
            in_long_name=is_named_T[1],
            is_number=np.isfinite(number_T),
            is_year=is_year(number_T),
            position=np.arange(T) / T,
            is_first=np.arange(T) == 0,
        )
        self.features_TF = stack_features((T,), *word_features.values())
