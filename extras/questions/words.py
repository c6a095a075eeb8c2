"""The words and numbers of cells and questions, as all heads read them."""

import functools
import math
import re
import unicodedata

from .protocols import DATE, Cell, Tables
from .tables import Table, read_cell

STOP_WORDS = set(
    """a an and are at by did do does for from had has have how in is it of on or s that the to was were what when which
    who with""".split()
)
CARDINALS = "one two three four five six seven eight nine ten".split()
ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()
NUMBER_WORDS = {word: str(n) for words in (CARDINALS, ORDINALS) for n, word in enumerate(words, 1)} | {"zero": "0"}
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
MONTH = rf"({'|'.join(MONTHS)})(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
SCALES = dict(k=1e3, thousand=1e3, mn=1e6, million=1e6, bn=1e9, billion=1e9, trillion=1e12)


def normalise(text: str) -> str:
    text = re.sub(r"(?<=\d)[¹²³⁰⁴-⁹]+$", "*", text)  # a footnote mark, and no digit
    text = re.sub("^'(?=[-+=@])", "", text)  # what keeps a spreadsheet from running a cell
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


@functools.lru_cache(1 << 16)
def fold(text: str) -> str:
    """In lower case, without accents, and with one kind of quote and of dash."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", normalise(text)))
    return text.translate(str.maketrans("‘’´`“”‐‑‒–—−", "''''\"\"------"))


def cell_numbers(table: Table, cell: Cell) -> tuple[float, float, float]:
    """A cell's number; what it is sorted by; and its margin, as of the score 3-1. NaN stands for none.

    A date's number is its year, a duration's its seconds, and other text's the first number in it.
    """
    return numbers_in(table.reader, cell, table.facts.get("decimal_comma", False))


@functools.lru_cache(1 << 18)
def numbers_in(reader: Tables, cell: Cell, decimal_comma: bool) -> tuple[float, float, float]:
    if cell.value is not None:
        return cell.value, cell.value, math.nan
    text = fold(cell.plain[:200])
    if cell.type == DATE and (date := re.match(r"(\d{4})-(\d\d)(?:-(\d\d))?", text)):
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
    numbers = [value for digits in texts if (value := read_cell(reader, digits, decimal_comma).value) is not None]
    if not numbers:
        return math.nan, math.nan, math.nan
    month = re.search(rf"\b{MONTH}\b", text)
    if month and numbers[0] <= 31:
        year = numbers[-1] if numbers[-1] > 1000 else 0
        return year or numbers[0], year + part_of_year(MONTHS.index(month[1]) + 1, numbers[0]), math.nan
    margin = numbers[0] - numbers[1] if len(numbers) > 1 else math.nan
    return numbers[0], numbers[0], margin


def part_of_year(month: int, day: float) -> float:
    """Below 1, and in the calendar's order."""
    return (31 * month + day) / 500
