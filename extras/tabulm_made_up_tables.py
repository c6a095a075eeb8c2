"""Made-up tables for training the query head, so that it meets every kind of column whatever the user's tables have."""

from __future__ import annotations

import datetime
import random
import re
from typing import TYPE_CHECKING

from .tabulm_wordings import AMOUNT_TITLES, CATEGORY_TITLES, DATE_TITLES, NOUNS, VALUES

if TYPE_CHECKING:
    from train_tabulm import Table

    from .tabulm_script import Script


def nonsense(rng: random.Random) -> str:
    return "".join(rng.choice("bcdfghklmnprstvwz") + rng.choice("aeiou") for _ in range(3)) + rng.choice(
        [*"klmnrs", ""]
    )


def draw(pool: str, rng: random.Random, unknown: float = 0) -> str:
    """An entry of the pool; or, with the probability `unknown`, one or two nonsense words."""
    if rng.random() < unknown:
        return " ".join(nonsense(rng) for _ in range(rng.choice([1, 1, 2])))
    return rng.choice(pool.split()).replace("_", " ")


def draw_values(rng: random.Random, count: int, repeats: bool) -> list[str]:
    """Names, of which some share a word."""
    names: list[str] = []
    for _ in range(rng.randint(2, 6) if repeats else count):
        name = draw(VALUES, rng, 0.6 if repeats else 0.95).title()
        names.append(f"{name} {rng.choice(names).split()[-1]}" if names and rng.random() < 0.1 else name)
    return rng.choices(names, k=count) if repeats else names


def draw_dates(rng: random.Random, count: int, title: str) -> list[str]:
    first = datetime.date(rng.randint(1960, 2020), 1, 1)
    days, form = (365 * 30, "%Y") if "year" in title else rng.choice([(90, "%F"), (900, "%F"), (9000, "%F")])
    if title == "month":
        days, form = 1500, rng.choice(["%Y-%m", "%Y-%m-01", "%B", "%b"])
    elif title == "year":
        days, form = rng.choice([1500, 9000]), rng.choice(["%Y", "%Y", "%Y-01-01"])
    return [(first + datetime.timedelta(rng.randrange(days))).strftime(form) for _ in range(count)]


def draw_columns(rng: random.Random, noun: str) -> dict[str, list[str]]:
    """Each column's title in plain words, and its cells."""
    R = rng.randint(5, 30)
    columns = {}
    if rng.random() < 0.45:
        first = rng.choice([1, 100, 1001, 10248])
        title = rng.choice(["id", "rank", f"{noun} id", f"{noun} id", f"{noun} number", f"{noun} no", noun])
        form = rng.choice(["{}", "{}", "{}", "AB-{}", "X{}"])
        columns[title] = [form.format(first + r) for r in range(R)]
    names = rng.choice([[], [], ["name"], [noun], [noun], [f"{noun} name"], ["first name", "last name"]])
    columns |= {title: draw_values(rng, R, False) for title in names}

    def qualified(title: str) -> str:
        return f"{noun} {title}" if " " not in title and rng.random() < 0.12 else title

    others = {}
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3])):
        title = qualified(draw(CATEGORY_TITLES, rng, 0.2))
        others[title] = draw_values(rng, R, rng.random() < 0.8)
        if rng.random() < 0.2:
            others[f"{title} id"] = [str(10 * rng.randint(1, 5)) for _ in range(R)]
            del others[title]
    if rng.random() < 0.15:
        others[rng.choice(["active", "remote", nonsense(rng)])] = rng.choices(["Yes", "No"], k=R)
    for _ in range(rng.choice([0, 0, 1, 1, 1, 2, 2])):
        title = draw(DATE_TITLES, rng, 0.1)
        if rng.random() < 0.2:
            title = f"{noun} date"
        others[title] = draw_dates(rng, R, title)
    titles = [qualified(draw(AMOUNT_TITLES, rng, 0.25)) for _ in range(rng.choice([1, 1, 2, 2, 3, 4, 5]))]
    if rng.random() < 0.2:
        titles.append(rng.choice(["num {}s", "number of {}s", "total {}s", "{} count"]).format(draw(NOUNS, rng, 0.6)))
    if rng.random() < 0.12:  # a wide table, with a column for each year or each candidate
        prefix = rng.choice(["", "", "fy ", f"{titles[0]} "])
        years = [f"{prefix}{year}" for year in range(2019, 2022)]
        titles = rng.choice([years, years, [nonsense(rng) for _ in range(3)] + ["total"]])
        if titles[-1] == "total":
            others["winner"] = rng.choices(titles[:3], k=R)
    for title in titles:
        top, decimals = rng.choice([10, 100, 1000, 100_000]), rng.choice([0, 0, 2])
        others[title] = [f"{rng.uniform(0, top):.{decimals}f}" for _ in range(R)]
    order = rng.sample(list(others), len(others)) if rng.random() < 0.5 else others
    return columns | {title: others[title] for title in order}


def write_title(title: str, style: str, rng: random.Random) -> str:
    """As people write titles: Unit Price, unit_price, UnitPrice or unitprice, and sometimes cut short."""
    words = title.split()
    for i, word in enumerate(words):
        if len(word) > 5 and rng.random() < 0.1:
            words[i] = rng.choice([word[:3], word[:4], word[0] + re.sub("[aeiou]", "", word[1:])[:2]])
    return {"spaces": " ", "snake": "_", "camel": "", "joined": ""}[style].join(
        word if style in ("snake", "joined") else word.title() for word in words
    )


def made_up_table(script: Script, seed: object) -> Table:
    """Its facts also give the titles in plain words, and what its rows are."""
    rng = random.Random(str(seed))
    noun = draw(NOUNS, rng, 0.3).split()[0]
    columns = draw_columns(rng, noun)
    style = rng.choice(["spaces", "spaces", "snake", "snake", "camel", "camel", "joined"])
    titles = [write_title(title, style, rng) for title in columns]
    header = [script.Cell(title, script.normalise(title), script.HEADER) for title in titles]
    body = [script.read_column(texts, False, title) for title, texts in columns.items()]
    facts = dict(types=[script.column_type(cells) for cells in body], plain_titles=list(columns), noun=noun)
    return script.Table("made up", [header, *map(list, zip(*body, strict=True))], facts)
