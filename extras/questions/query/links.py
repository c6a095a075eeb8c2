"""What the query head is told: a table's columns, and how each word of a question links to each of them.

A word links to a column through its title, or by being part of a mention: a value that rows can be selected by.
Shapes: T a question's words, R rows (without the header and totals), K columns, F features
"""

import calendar
import functools
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..protocols import Cell
from ..tables import Table, data_rows, per_table, read_as, spell_number
from ..words import NUMBER_WORDS, SCALES, STOP_WORDS, cell_numbers, fold
from .wordings import ALIASES

TEXT, AMOUNT, CODE, DATE = "text", "amount", "code", "date"  # a code is a number that is never added up, such as an id
CODE_TITLE = re.compile(
    r"(.* )?(id|\w{3,}(?<!pa|ov|qu)id|\w{3,}(?<!i)num|nr|\w*code|key|ref|sku|zip|phone|fips|isbn|rank|ranking|#)"
    r"|.+ (number|num|no)|(id|rank) .*|year|month|quarter|week|day|order|invoice|ticket|account|customer|employee"
    r"|flight|store|route|item|district|ward|precinct|room|case|permit|patient|student|subject|station|hour"
)
QUANTITY = r"-?[\d.,:]+ ?[^\d\s-]{0,8}"  # such as 12 lbs or 1:02
MONTH_NUMBERS = {name: n for n in range(1, 13) for name in (calendar.month_name[n], calendar.month_abbr[n])}
LIKENESSES = (1, 2, 4, 8, 16, 32)  # of two words, a bit each
EQUAL, SAME_STEM, PREFIX, INSIDE, ABBREVIATED, RELATED_WORD = LIKENESSES
PERCENT = 0.01
UNIT_SCALES = SCALES | {"m": 1e6, "%": PERCENT, "percent": PERCENT}
NAMING_SHARE = 0.6  # a column with more distinct values than this can name the rows
NUMERIC_SHARE = 0.7  # and one with more numbers than this is read as numbers
MAX_WORDS = 62  # of a cell, and of a title, whose words are the bits of one integer
LAST_YEAR = 2040  # that two digits can stand for


@functools.lru_cache(1 << 16)
def written_words(text: str) -> tuple[str, ...]:
    """The words in their own case. A number is one word, and so is a date in digits."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", unicodedata.normalize("NFKC", text[:2000]))
    text = re.sub(r"(?<!\S)-[$€£]", "-", text)  # -$5 is -5
    text = re.sub(r"(?<!\S)(-?)(?=\.\d)", r"\g<1>0", text)  # .5 is 0.5
    date = r"\d{4}[-/]\d\d(?:[-/]\d\d)?(?!\d)|\d\d?[-/.]\d\d?[-/.]\d{2,4}"
    return tuple(re.findall(rf"{date}|(?:(?<!\S)-)?\d+(?:[.,:]\d+)*|[^\W\d_]+\d*|[<>!]?=|[<>%#$€£]", text))


@functools.lru_cache(1 << 16)
def stem(word: str) -> str:
    """The same for bank, banks and banking; for Germany and German; and for March and Mar."""
    if month := MONTH_NUMBERS.get(word.title()):
        return calendar.month_abbr[month].lower()
    word = re.sub(r"(?<=[a-z]{3})((?<!t)ies|ied|ing|ed|(?<!ti)es|(?<!s)s)$", "", fold(word))
    word = re.sub(r"(?<=[a-z]{3})(ese|ian|an|[ae]|(?<!t)y)+$", "", re.sub("tie$", "ty", word))  # county is not count
    return re.sub(r"(?<=[a-z]{2})([a-z])\1$", r"\1", word)


def title_words(title: str) -> tuple[str, ...]:
    """Also split within unitPrice, GDPGrowth and FY2021."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[A-Za-z]{2})(?=\d)", " ", title)
    return tuple(map(fold, written_words(spaced)))


def date_key(cell: Cell) -> float:
    """The number YYYYMMDD, with zeros for the parts that the date lacks."""
    found = re.match(r"(\d{4})(?:-(\d\d))?(?:-(\d\d))?(?!\d)", cell.plain)
    if not found:
        return math.nan
    year, month, day = map(int, found.groups("0"))
    if year > LAST_YEAR and found[1] not in cell.text:  # 5/2/64 is in 1964
        year -= 100
    return float(10000 * year + 100 * month + day)


class Column:
    """A column's kind, the key that orders each of its rows, and an index of its texts."""

    def __init__(self, table: Table, c: int, rows: Sequence[int]) -> None:
        self.title = table.rows[0][c].text
        self.words = tuple(word[:30] for word in title_words(self.title))
        self.cells = [table.rows[r][c] for r in rows]
        filled = [cell for cell in self.cells if not cell.is_null]
        ids = {plain: i for i, plain in enumerate(dict.fromkeys(cell.plain for cell in filled))}
        self.value_R = np.array([ids.get(cell.plain, -1) for cell in self.cells])
        self.spellings = list({cell.plain: cell.text for cell in filled}.values())  # of each distinct value
        self.distinct_share = len(ids) / max(1, len(filled))

        numbers = [cell for cell in filled if cell.value is not None or re.fullmatch(QUANTITY, cell.plain)]
        self.keys_R = np.full(len(rows), math.nan)
        self.kind = TEXT
        is_flag = set(ids) == {"0", "1"}
        if table.facts["types"][c] == "DATE" or (filled and all(map(self.is_year, filled))):
            self.kind = DATE
            self.keys_R = np.array([date_key(cell) for cell in self.cells])
        elif len(numbers) > NUMERIC_SHARE * len(filled) and not is_flag:
            known = {cell: cell_numbers(table, cell)[1] for cell in numbers}
            self.keys_R = np.array([known.get(cell, math.nan) for cell in self.cells])
            self.kind = CODE if self.is_code(numbers) else AMOUNT

        self.scales = self.find_scales(numbers)
        codes = sum(bool(re.fullmatch(r".*\d.*|[A-Z]{1,5}", cell.text)) for cell in filled)
        self.has_names = self.kind == TEXT and codes < len(filled) / 2

        self.texts: list[tuple[str, ...]] = []  # the words of each distinct value
        self.values_with: dict[str, set[int]] = defaultdict(set)  # by a word's stem
        for plain in ids if self.kind == TEXT else ():
            is_yes = plain in ("yes", "y", "true") or (is_flag and plain == "1")  # called by its title, as "active" is
            words = self.words if is_yes else tuple(map(fold, written_words(plain)[:MAX_WORDS]))
            aliases = " ".join(ALIASES.get(name, "") for name in (*words, "=" + "_".join(words)))
            for word in (*words, plain, *aliases.split()):
                self.values_with[stem(word)].add(len(self.texts))
            self.texts.append(words)

    def find_scales(self, numbers: list[Cell]) -> set[float]:
        """Those that the column's numbers are given in, as in "Sales (millions)", "120 m" or "10%"."""
        in_title = {UNIT_SCALES.get(word.removesuffix("s")) for word in self.words} - {PERCENT}  # it may hold 0.1
        in_cells = {UNIT_SCALES.get(cell.plain.lstrip("-.0123456789 ")) for cell in numbers}
        too_large_for_fractions = {PERCENT} if (abs(self.keys_R) > 2).any() else set()
        return set(filter(None, in_title | in_cells | too_large_for_fractions))

    def naming_rank(self) -> tuple[bool, ...]:
        return self.distinct_share >= NAMING_SHARE, self.has_names, self.kind == TEXT, self.distinct_share > 0.85

    def is_year(self, cell: Cell) -> bool:
        return "year" in self.words and bool(re.fullmatch(r"[12]\d{3}", cell.plain))

    def is_code(self, numbers: list[Cell]) -> bool:
        """By its title; or as its numbers are serial ones, have leading zeros, or are times."""
        if any(re.match(r"0\d|\d+:\d", cell.text) for cell in numbers):
            return True
        if (np.nan_to_num(self.keys_R) % 1).any():
            return False
        steps = np.diff(self.keys_R)
        widest_step = 9 if self.keys_R[0] >= 1000 else 1  # as in 5001, 5004, 5005
        is_serial = len(steps) > 2 and ((steps > 0) & (steps <= widest_step)).all()
        return bool(is_serial or CODE_TITLE.fullmatch(" ".join(self.words)))


class Schema:
    """A table's columns. `namer` is the one that answers "Which?" or "Who?"."""

    def __init__(self, table: Table) -> None:
        self.rows = data_rows(table)
        self.columns = columns = [Column(table, c, self.rows) for c in range(len(table.rows[0]))]
        self.namer = max(self.of_kind(TEXT, CODE, DATE) or [0], key=lambda c: columns[c].naming_rank())
        self.features_KF = np.array([list(self.describe(c).values()) for c in range(len(columns))], np.float32)

    def of_kind(self, *kinds: str) -> list[int]:
        return [c for c, column in enumerate(self.columns) if column.kind in kinds]

    def describe(self, c: int) -> dict[str, float]:
        column = self.columns[c]
        alike = self.of_kind(column.kind)
        return dict(
            is_text=column.kind == TEXT,
            is_amount=column.kind == AMOUNT,
            is_code=column.kind == CODE,
            is_date=column.kind == DATE,
            has_names=column.has_names,
            is_namer=c == self.namer,
            is_first_of_its_kind=c == alike[0],
            is_alone_of_its_kind=len(alike) == 1,
            distinct_share=column.distinct_share,
            is_unique=column.distinct_share == 1,
            title_ends_in_name=column.words[-1:] == ("name",),
            title_ends_in_id=column.words[-1:] in [("id",), ("no",), ("code",), ("number",)],
        )


schema_of = per_table(Schema)


class Mention(NamedTuple):
    """Words of a question that give a value of one column."""

    column: int
    span: range
    value: str  # as it was understood, for the answer's source
    signs_R: np.ndarray  # 0 where a row has the value, 1 where it is above or other, -1 below, NaN where it is empty
    share: float = 1  # of the cell's words
    is_exact: bool = True  # or else only the stems agree


def text_mentions(c: int, column: Column, words: Sequence[str]) -> Iterator[Mention]:
    """Each longest run of words that some cell has all of. The cells that it matches best are the ones meant."""
    start = 0
    while start < len(words):
        end = start + 1
        values = column.values_with.get(stem(words[start]), set())
        while values and end < len(words) and (shared := values & column.values_with.get(stem(words[end]), set())):
            values = shared
            end += 1
        if values:
            said = set(words[start:end])
            fits = {i: (len(said) >= len(set(column.texts[i])), said <= set(column.texts[i])) for i in values}
            is_whole, is_exact = best = max(fits.values())
            meant = [i for i in values if fits[i] == best]
            if is_whole or not said <= STOP_WORDS:
                signs_by_value = np.ones(len(column.texts) + 1)
                signs_by_value[meant] = 0
                signs_by_value[-1] = math.nan
                signs_R = signs_by_value[column.value_R]
                share = len(said) / max(len(said), min(len(column.texts[i]) for i in meant))
                value = " or ".join(column.spellings[i] for i in sorted(meant)[:3])
                if len(meant) > 3:
                    value += " or others"
                yield Mention(c, range(start, end), value, signs_R, share, is_exact)
        start = end


def find_numbers(table: Table, words: Sequence[str]) -> Iterator[tuple[int, float, float]]:
    """Each number's place, its value, and the scale that follows it."""
    scales = UNIT_SCALES | {"b": 1e9}
    for t, (word, following) in enumerate(itertools.pairwise([*words, ""])):
        text = "0" if word == "no" else NUMBER_WORDS.get(word, word)
        if not re.fullmatch(r"-?[\d.,:]+", text):
            continue
        if following in ("am", "pm"):
            text = f"{text} {following}" if ":" in text else f"{text}:00 {following}"
        value, _, _ = cell_numbers(table, read_as(table, text))
        if math.isfinite(value):
            yield t, value, scales.get(following, 1)


def number_mention(c: int, column: Column, t: int, value: float, scale: float) -> Mention:
    """A column may be in millions or percent already, as it says, or as only the bare number is in its range."""
    signs_R = np.sign(column.keys_R - float(f"{value * scale:.15g}"))
    bare_R = np.sign(column.keys_R - value)
    if scale in column.scales or (is_in_range(bare_R) and not is_in_range(signs_R)):
        return Mention(c, range(t, t + 1), spell_number(value), bare_R)
    return Mention(c, range(t, t + 1), spell_number(value * scale), signs_R)


def is_in_range(signs_R: np.ndarray) -> bool:
    return bool((signs_R >= 0).any() and (signs_R <= 0).any())


def find_dates(table: Table, words: Sequence[str]) -> Iterator[tuple[range, float]]:
    """The words and the `date_key` of each date, month or year."""

    def part(word: str) -> tuple[str, float]:
        if month := MONTH_NUMBERS.get(word.title()):
            return "M", 100 * month
        if re.fullmatch(r"\d\d?|[12]\d{3}", word):
            return ("Y", 10000 * int(word)) if len(word) == 4 else ("D", int(word))
        if re.match(r"\d+[-/.]\d", word) and math.isfinite(key := date_key(read_as(table, word))):
            return "W", key  # a whole date
        return "o" if word == "of" else " ", 0

    parts = [part(word) for word in words]  # one letter a word: Whole date, Day, Month, Year, or "of"
    for found in re.finditer("W|Do?MY?|MDY?|Mo?Y|M|Y", "".join(letter for letter, _ in parts)):
        yield range(*found.span()), sum(key for _, key in parts[found.start() : found.end()])


def date_mentions(c: int, column: Column, span: range, key: float) -> Iterator[Mention]:
    """Only the parts that the question gives are compared, so "August" is that month of any year."""
    if not np.nansum(column.keys_R % 10000):  # a column of years
        span, key = span[-1:], key - key % 10000
    parts = [(10000, 10000), (100, 100), (1, 100)]  # the unit and the count of years, months and days
    if key:
        asked_R = sum(column.keys_R // unit % count * unit for unit, count in parts if key // unit % count)
        year, month, day = (int(key // unit % count) for unit, count in parts)
        month_name = calendar.month_name[month] if month <= 12 else month  # the season 2011-14 reads as a month
        value = " ".join(str(part) for part in (day, month_name, year) if part)
        yield Mention(c, span, value, np.sign(asked_R - key))


class Lexicon:
    """The words that the head knows, and groups of related ones, such as "salary pay earn". A checkpoint keeps it."""

    def __init__(self, words: list[str], related: list[str]) -> None:
        self.ids = {word: i for i, word in enumerate(words)}
        self.related = related
        self.groups: dict[str, set[int]] = defaultdict(set)
        for number, group in enumerate(related):
            for word in group.split():
                self.groups[stem(word)].add(number)
        self.link_titles = functools.lru_cache(1 << 18)(self.compare_with_titles)
        self.split = functools.lru_cache(1 << 16)(self.split_word)

    def split_word(self, word: str) -> list[str]:
        """Words that a title runs together, as netincome and avgtemp do. The longest known part decides."""
        cuts = [(word[:i], word[i:]) for i in range(3, len(word) - 2) if word not in self.ids]
        known = {cut: sum(len(part) for part in cut if part in self.ids) for cut in cuts}
        if not any(known.values()):
            return [word]
        return [piece for part in max(known, key=known.__getitem__) for piece in self.split(part)]

    def titles(self, schema: Schema, words: Sequence[str]) -> tuple[tuple[str, ...], ...]:
        """The words of each title. One that the question has whole is not split."""
        said = set(map(stem, words))
        split = ([[word] if stem(word) in said else self.split(word) for word in c.words] for c in schema.columns)
        return tuple(tuple(itertools.chain(*parts))[:MAX_WORDS] for parts in split)

    def compare_with_titles(self, word: str, titles: tuple[tuple[str, ...], ...]) -> np.ndarray:
        return np.array([self.compare_with_title(word, title) for title in titles])

    def compare(self, word: str, other: str) -> int:
        """The ways in which a question's word is like a title's, as bits of LIKENESSES."""
        root, other_root = stem(word), stem(other)
        ways = EQUAL * (word == other) | SAME_STEM * (root == other_root)
        if root in self.groups and other_root in self.groups and self.groups[root] & self.groups[other_root]:
            ways |= RELATED_WORD
        if word in STOP_WORDS or other in STOP_WORDS or not word.isalpha():
            return ways
        if (len(word) > 3 and root in other) or (len(other) > 2 and other in word):
            ways |= INSIDE
        if word[:1] == other[:1]:
            if min(len(root), len(other_root)) > 2 and (root.startswith(other_root) or other_root.startswith(root)):
                ways |= PREFIX
            short, long = sorted([word, other], key=len)
            letters = iter(long)
            if 1 < len(short) < min(6, len(long) - 1) and all(letter in letters for letter in short):
                ways |= ABBREVIATED
        return ways

    def compare_with_title(self, word: str, title: tuple[str, ...]) -> tuple[int, int, int]:
        """As bits: the ways in which the word is like any of the title's, the words that it is, and that it is like."""
        initials = "".join(other[:1] for other in title)
        if word == "".join(title) or (word == initials and len(word) > 2):  # as lifeexp for lifeExp, and mpg
            return EQUAL | SAME_STEM, 2 ** len(title) - 1, 2 ** len(title) - 1
        all_ways = same = alike = 0
        for i, other in enumerate(title):
            if ways := self.compare(word, other):
                all_ways |= ways
                same |= bool(ways & SAME_STEM) << i
                alike |= 1 << i
        return all_ways, same, alike


class Links:
    """A question's words, their features, and the features of their link to each column."""

    def __init__(self, table: Table, text: str, lexicon: Lexicon) -> None:
        self.table = table
        self.schema = schema = schema_of(table)
        self.written = written_words(text) or ("?",)
        self.words = words = [fold(word) for word in self.written]
        numbers = list(find_numbers(table, words))
        dates = list(find_dates(table, words))

        found: list[Mention] = []
        for c, column in enumerate(schema.columns):
            if column.kind == TEXT:
                found += text_mentions(c, column, words)
            elif column.kind == DATE:
                found += [mention for date in dates for mention in date_mentions(c, column, *date)]
            else:
                found += [number_mention(c, column, *number) for number in numbers]
        self.mentions = {(t, mention.column): mention for mention in found for t in mention.span}

        titles_TKF = self.describe_titles(lexicon)
        mentions_TKF = self.describe_mentions(found)
        self.features_TKF = np.concatenate([titles_TKF, mentions_TKF], axis=2, dtype=np.float32)
        self.is_mention_TK = mentions_TKF[..., 0] > 0
        self.is_like_title_TK = titles_TKF[..., : len(LIKENESSES)].sum(2) > 0
        numbered = {t for t, _, _ in numbers}
        dated = {t for span, _ in dates for t in span}
        word_features = dict(
            is_capitalised=[t > 0 and word[0].isupper() for t, word in enumerate(self.written)],
            is_plural=[word.endswith("s") for word in words],
            is_participle=[word.endswith(("ed", "ing")) for word in words],
            is_superlative=[word.endswith("est") for word in words],
            is_number=[t in numbered for t in range(len(words))],
            is_date=[t in dated for t in range(len(words))],
        )
        self.features_TF = np.array(list(word_features.values()), np.float32).T

    def describe_titles(self, lexicon: Lexicon) -> np.ndarray:
        titles = lexicon.titles(self.schema, self.words)
        links_TK3 = np.array([lexicon.link_titles(word, titles) for word in self.words])
        initials = "".join(word[:1] for word in self.words)
        for word in set().union(*titles) - STOP_WORDS:  # a title may have gdp for gross domestic product
            t = initials.find(word)
            if t >= 0 and len(word) > 1 and self.words[t] not in STOP_WORDS:
                links_TK3[t : t + len(word)] |= lexicon.link_titles(word, titles)
        ways_TKF = (links_TK3[..., :1] & LIKENESSES) > 0
        bits_TK2 = links_TK3[..., 1:]
        lengths_K1 = np.array([[max(1, len(title))] for title in titles])
        # The share of each title that the question has, and that it is like: in all, and in the words around this one.
        shares_K2 = np.bitwise_count(np.bitwise_or.reduce(bits_TK2)) / lengths_K1
        near_TK2 = bits_TK2.copy()
        for step in (1, 2):
            near_TK2[step:] |= bits_TK2[:-step]
            near_TK2[:-step] |= bits_TK2[step:]
        near_TK2 = np.bitwise_count(near_TK2) / lengths_K1 * (bits_TK2 > 0)
        is_best_TK2 = (near_TK2 == near_TK2.max(1, keepdims=True)) & (near_TK2 > 0)
        is_last_TK2 = bits_TK2 >> (lengths_K1 - 1)  # a title's last word says most, as in "order value"
        shares_TK2 = np.broadcast_to(shares_K2, near_TK2.shape)
        return np.concatenate([ways_TKF, shares_TK2, near_TK2, is_best_TK2, is_last_TK2], axis=2)

    def describe_mentions(self, mentions: list[Mention]) -> np.ndarray:
        features_TKF = np.zeros((len(self.words), len(self.schema.columns), 8))
        for mention in mentions:
            rows = np.count_nonzero(mention.signs_R == 0)
            rivals = [other for other in mentions if other.span[0] in mention.span or mention.span[0] in other.span]
            features = dict(
                is_mention=True,
                share=mention.share,
                is_whole=mention.share == 1,
                is_exact=mention.is_exact,
                fits_one_row=rows == 1,
                fits_several_rows=rows > 1,
                is_in_range=is_in_range(mention.signs_R),
                is_longest=all(len(other.span) <= len(mention.span) for other in rivals),
            )
            features_TKF[mention.span, mention.column] = list(features.values())
        return features_TKF
