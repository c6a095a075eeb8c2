"""The words and numbers by which the cell head matches a question to a table."""

import functools
import re
import zlib

import numpy as np

from ..protocols import Tables
from ..tables import Table, read_cell, spell_number
from ..words import NUMBER_WORDS, SCALES, cell_numbers, fold

MAX_WORDS = 48  # of a question, and of a cell


@functools.lru_cache(1 << 18)
def match_words(text: str) -> tuple[str, ...]:
    """The words by which questions are matched to cells. A number is one word, and so is a Chinese character."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", fold(text[:2000]))
    letter = r"[^\W\d_\u3040-\u9fff]|[\u0900-\u0eff]"  # \w leaves out the vowel signs of Indian scripts and Thai
    words = re.findall(rf"(?:(?<!\S)-)?\d+(?:[.,:]\d+)*|[\u3040-\u9fff]|(?:{letter})+|[%#$]", text)
    return tuple(words if len(words) <= MAX_WORDS else words[: MAX_WORDS // 2] + words[-MAX_WORDS // 2 :])


@functools.lru_cache(1 << 18)
def match_keys(reader: Tables, word: str) -> tuple[int, ...]:
    """Three hashes: of the word, of its first five letters without a plural s, and of its first three."""
    word = NUMBER_WORDS.get(word, word)
    forms = (word, word.removesuffix("s")[:5] or word, word[:3]) if word.isalpha() else [spell_key(reader, word)] * 3
    return tuple(zlib.crc32(form.encode()) for form in forms)


def spell_key(reader: Tables, word: str) -> str:
    value = read_cell(reader, word).value
    return word if value is None else spell_number(value)


def question_numbers(words: tuple[str, ...], table: Table) -> np.ndarray:
    """The number that each word stands for, or NaN. The table's own style decides what 1.200 means."""
    numbers = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        cell = read_cell(table.reader, NUMBER_WORDS.get(word, word), table.facts.get("decimal_comma", False))
        numbers.append(cell_numbers(table, cell)[0] * SCALES.get(following, 1))
    return np.array(numbers)


def find_names(words: tuple[str, ...], texts: list[tuple[str, ...]], candidates: np.ndarray) -> tuple[np.ndarray, ...]:
    """Which texts the question has whole; and which of its words are in such a name, and in one of several words.

    Longer names come first: 'Kigali City' goes before 'Kigali'.
    """
    is_named = np.zeros(len(texts), bool)
    covered_T = np.zeros(len(words), int)  # by a name of this length
    starts: dict[tuple[str, ...], list[int]] = {}
    for name in sorted({texts[i] for i in candidates}, key=lambda name: (-len(name), name)):
        n = len(name)
        starts[name] = [t for t in range(len(words)) if words[t : t + n] == name and covered_T[t : t + n].max() <= n]
        for t in starts[name]:
            covered_T[t : t + n] = n
    is_named[candidates] = [bool(starts[texts[i]]) for i in candidates]
    return is_named, np.array([covered_T > 0, covered_T > 1])
