"""The words and numbers by which a question is matched to a table."""

from __future__ import annotations

import functools
import math
import re
import zlib
from typing import TYPE_CHECKING

import numpy as np

from .tabulm_questions import answer_cell, fold

if TYPE_CHECKING:
    from train_tabulm import Cell, Table

    from .tabulm_script import Script

STOP_WORDS = set("a an and are at by did do does for from had has have how in is it of on or s that the to was were "
                 "what when which who with".split())  # fmt: skip
CARDINALS = "one two three four five six seven eight nine ten".split()
ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()
NUMBER_WORDS = {word: str(n) for words in (CARDINALS, ORDINALS) for n, word in enumerate(words, 1)} | {"zero": "0"}
MAX_WORDS = 48  # of a question, and of a cell


@functools.lru_cache(1 << 18)
def match_words(text: str) -> tuple[str, ...]:
    """The words by which questions are matched to cells. A number is one word, and so is a Chinese character."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", fold(text[:2000]))
    letter = r"[^\W\d_\u3040-\u9fff]|[\u0900-\u0eff]"  # \w leaves out the vowel signs of Indian scripts and Thai
    words = re.findall(rf"(?:(?<!\S)-)?\d+(?:[.,:]\d+)*|[\u3040-\u9fff]|(?:{letter})+|[%#$]", text)
    return tuple(words if len(words) <= MAX_WORDS else words[: MAX_WORDS // 2] + words[-MAX_WORDS // 2 :])


@functools.lru_cache(1 << 18)
def match_keys(script: Script, word: str) -> tuple[int, ...]:
    """Three hashes: of the word, of its first five letters without a plural s, and of its first three."""
    word = NUMBER_WORDS.get(word, word)
    forms = (word, word.removesuffix("s")[:5] or word, word[:3]) if word.isalpha() else [spell_key(script, word)] * 3
    return tuple(zlib.crc32(form.encode()) for form in forms)


def spell_key(script: Script, word: str) -> str:
    value = answer_cell(script, word).value
    return word if value is None else script.spell_number(value)


@functools.lru_cache(1 << 18)
def cell_numbers(script: Script, cell: Cell) -> tuple[float, float, float]:
    """A cell's number; what it is sorted by; and its margin, as of the score 3-1. NaN stands for none.

    A date's number is its year, a duration's its seconds, and other text's the first number in it.
    """
    if cell.value is not None:
        return cell.value, cell.value, math.nan
    text = fold(cell.plain[:200])
    if cell.type == script.DATE and (date := re.match(r"(\d{4})-(\d\d)(?:-(\d\d))?", text)):
        return float(date[1]), int(date[1]) + part_of_year(int(date[2]), int(date[3] or 0)), math.nan
    if time := re.search(r"(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)(?: ?([ap])\.?m\b)?", text):
        hours, minutes, seconds = (float(part or 0) for part in time.groups()[:3])
        if time[4]:  # a time of day is counted as its 24-hour spelling would be
            shift = 12 * (time[4] == "p")
            if time[1]:
                hours = hours % 12 + shift
            else:  # 3:45 pm is read as 15:45 is, in minutes and seconds
                minutes = minutes % 12 + shift
        seconds += 3600 * hours + 60 * minutes
        return seconds, seconds, math.nan
    texts = re.findall(r"(?:^-|(?<= )-)?(?:\d{1,3}(?: \d{3})+(?!\d)|\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)", text)
    numbers = [value for digits in texts if (value := answer_cell(script, digits).value) is not None]
    if not numbers:
        return math.nan, math.nan, math.nan
    month = re.search(rf"\b({'|'.join(script.MONTHS)})(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b", text)
    if month and numbers[0] <= 31:
        year = numbers[-1] if numbers[-1] > 1000 else 0
        return year or numbers[0], year + part_of_year(script.MONTHS.index(month[1]) + 1, numbers[0]), math.nan
    margin = numbers[0] - numbers[1] if len(numbers) > 1 else math.nan
    return numbers[0], numbers[0], margin


def part_of_year(month: int, day: float) -> float:
    """Below 1, and in the calendar's order."""
    return (31 * month + day) / 500


def question_numbers(words: tuple[str, ...], table: Table) -> np.ndarray:
    """The number that each word stands for, or NaN. The table's own style decides what 1.200 means."""
    script = table.script
    decimal_comma = (table.whole or table).cache.get("decimal_comma", False)
    numbers = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        spelling = NUMBER_WORDS.get(word, word)
        cell = script.read_column([spelling], True)[0] if decimal_comma else answer_cell(script, spelling)
        numbers.append(cell_numbers(script, cell)[0] * script.SCALES.get(following, 1))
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
