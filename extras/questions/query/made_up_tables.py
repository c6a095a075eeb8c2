"""Made-up tables for training the query head, so that it meets every kind of column whatever the user's tables have."""

import datetime
import random
import re

from ..protocols import DATE, Tables
from ..tables import Table, read_cell
from .wordings import POOLS

# The days between dates, and how they are written.
PERIODS = {"day": (1, "%F"), "month": (31, "%Y-%m %Y-%m-01 %B"), "year": (366, "%Y %Y %Y-01-01")}


def nonsense(rng: random.Random) -> str:
    return "".join(rng.choice("bcdfghklmnprstvwz") + rng.choice("aeiou") for _ in range(4))[: rng.randint(4, 7)]


def draw(pool: str, rng: random.Random, unknown: float = 0) -> str:
    """An entry of one of POOLS; or, with the probability `unknown`, one or two nonsense words."""
    if rng.random() < unknown:
        return " ".join(nonsense(rng) for _ in range(1 if pool == "noun" else rng.choice([1, 1, 2])))
    entry = rng.choice(POOLS[pool].split()).replace("_", " ")
    return re.sub(r"\{(.*?)\}", lambda inner: draw(inner[1], rng, 0.25), entry)


def draw_values(rng: random.Random, count: int, repeats: bool, noun: str = "") -> list[str]:
    """Names, of which some share a word. It may be the noun, as in Kent County."""
    share = rng.choice([0, 0, 0, 0.4, 1])
    names: list[str] = []
    for _ in range(rng.randint(1, 6) if repeats else count):
        name = draw("value", rng, 0.6 if repeats else 0.95)
        if rng.random() < share:
            name += f" {noun}"
        names.append(f"{name} {rng.choice(names).split()[-1]}" if names and rng.random() < 0.1 else name)
    return [name.title().strip() for name in (rng.choices(names, k=count) if repeats else names)]


def draw_dates(rng: random.Random, count: int, period: str) -> list[str]:
    first = datetime.date(rng.randint(1960, 2020), 1, 1)
    days, forms = PERIODS.get(period, (rng.choice([3, 30, 300]), "%F"))
    form = rng.choice(forms.split())
    steps = rng.choices(range(count), k=count) if rng.random() < 0.3 else range(count)
    return [(first + datetime.timedelta(days * step)).strftime(form) for step in steps]


def draw_amount_titles(rng: random.Random) -> list[str]:
    """A word in parentheses is one that people say and the table leaves out, as in "murder (rate)"."""
    titles = [draw("title", rng) for _ in range(rng.choice([1, 1, 2, 2, 3, 4]))]
    if rng.random() < 0.35:  # a wide table, with one measure for each of several years or kinds
        measure = draw("measure", rng, 0.2)
        form = rng.choice(["{} {}", "{} ({})", "{} ({})"])
        parts = ["2019", "2020", "2021"] if rng.random() < 0.25 else [draw("kind", rng, 0.7) for _ in range(3)]
        titles[:2] = [form.format(part, measure) for part in parts]
        titles += rng.choice([[], [form.format("total", measure)], [f"{draw('kind', rng)} {measure}"]])
    return titles


def draw_columns(rng: random.Random, noun: str) -> dict[str, list[str]]:
    """Each column's title in plain words, and its cells."""
    R = rng.randint(5, 20)
    columns = {}
    if noun in PERIODS:
        columns[rng.choice([noun, "date"])] = draw_dates(rng, R, noun)
    else:
        if rng.random() < 0.5:
            first = rng.choice([1, 100, 1001, 10248])
            title = rng.choice(["id", "rank", "code", f"{noun} id", f"{noun} id", f"{noun} number", noun])
            form = rng.choice(["{}", "{}", "{}", "AB-{}", "X{}"])
            columns[title] = [form.format(first + r) for r in range(R)]
        name = f"{noun} name"
        names = rng.choice([[], ["name"], [noun], [noun], [name], [name], ["first name", "last name"]])
        columns |= {title: draw_values(rng, R, False, noun) for title in names}

    others = {}
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3])):
        form = rng.choice(["{}"] * 7 + [noun + " {}", "{} name", "{} id"])
        values = draw_values(rng, R, rng.random() < 0.8)
        ids = [str(10 * len(value)) for value in values]
        others[form.format(draw("category", rng, 0.2))] = ids if form == "{} id" else values
    if rng.random() < 0.2:
        others[draw("flag", rng, 0.4)] = rng.choices(["Yes", "No"], k=R)
    date_columns = rng.choice([0, 0, 1, 1, 2])
    for _ in range(0 if noun in PERIODS else date_columns):
        title = draw("date", rng, 0.1) if rng.random() < 0.7 else f"{noun} date"
        others[title] = draw_dates(rng, R, title.split()[-1])
    titles = draw_amount_titles(rng)
    if rng.random() < 0.1:  # its values are also titles
        others[rng.choice(["winner", "type"])] = rng.choices([title.split()[0] for title in titles], k=R)
    for title in titles:
        top, decimals = rng.choice([10, 100, 1000, 100_000]), rng.choice([0, 0, 2])
        others[title] = [f"{max(0, rng.uniform(-0.1, 1) * top):.{decimals}f}" for _ in range(R)]
    order = rng.sample(list(others), len(others)) if rng.random() < 0.5 else others
    return columns | {title: others[title] for title in order}


def write_title(title: str, style: str, rng: random.Random) -> str:
    """As people write titles: Unit Price, unit_price, UnitPrice or unitprice, and sometimes cut short."""
    words = re.sub(r"\(.*\)", "", title).split()
    for i, word in enumerate(words):
        if len(word) > 5 and rng.random() < (0.3 if style == "joined" else 0.1):
            words[i] = rng.choice([word[:3], word[:4], word[0] + re.sub("[aeiou]", "", word[1:])[:2]])
    separator = {"spaces": " ", "snake": "_", "camel": "", "joined": ""}[style]
    return separator.join(word if style in ("snake", "joined") else word.title() for word in words)


def made_up_table(reader: Tables, seed: object) -> Table:
    """Its facts also give the titles in plain words, and what its rows are."""
    rng = random.Random(str(seed))
    noun = draw("noun", rng, 0.25)
    columns = draw_columns(rng, noun)
    style = rng.choice(["spaces", "spaces", "snake", "snake", "camel", "camel", "joined"])
    titles = [write_title(title, style, rng) for title in columns]
    header = [read_cell(reader, title) for title in titles]
    body = [reader.read_column(texts, False, title, False) for title, texts in columns.items()]
    types = ["DATE" if 2 * sum(cell.type == DATE for cell in cells) > len(cells) else "" for cells in body]
    facts = dict(types=types, plain_titles=list(columns), noun=noun)
    return Table("made up", [header, *map(list, zip(*body, strict=True))], facts, reader)
