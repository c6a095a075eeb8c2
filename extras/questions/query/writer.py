"""Questions for the query head, each with its query. Some name what the table lacks, which teaches it to doubt."""

import calendar
import random
import re
from collections.abc import Sequence

import numpy as np

from ..tables import Table, spell_number
from ..templates import draw_wording
from ..words import CARDINALS, ORDINALS, STOP_WORDS
from .links import AMOUNT, CODE, DATE, RELATED_WORD, SAME_STEM, TEXT, Lexicon, Links, schema_of, stem, written_words
from .made_up_tables import draw, nonsense
from .network import MISSING, NO_TARGET, TITLE, UNUSED, QueryExample, column_label, split_label
from .queries import OPERATIONS
from .wordings import KINDS, RULES

Piece = tuple[str, int]  # some words of a question, and their label
ABSENT = 0.17  # the probability that a slot names something that the table lacks
SMALL_WORDS = r"\b(the|is|of|a|are|was|for)\b"
LABEL_WORDS = {"id", "name", "no", "number", "code"}  # "Which order?" asks for "order id"


class Unfit(Exception):
    """This wording cannot be used with this table."""


def plural(noun: str) -> str:
    return noun if noun.endswith(("s", "people", "staff")) else re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"


class Writer:
    """Writes one question about a table, by expanding RULES.

    `columns` has each slot's column. One that is called by an absent name still has one, as the best guess.
    Conditions are taken from one `row`, so that they can be met.
    """

    def __init__(self, table: Table, lexicon: Lexicon, rng: random.Random) -> None:
        self.table = table
        self.lexicon = lexicon
        self.rng = rng
        self.schema = schema_of(table)
        self.sign = rng.choice("+++--")
        self.row = rng.randrange(len(self.schema.rows))
        self.columns: dict[str, int] = {}
        self.naming: list[int] = []  # the columns by which X and Y are named
        self.may_lack = self.chance(0.7)

    def chance(self, p: float) -> bool:
        return self.rng.random() < p

    def lacks(self, p: float = ABSENT) -> bool:
        """Whether to name something that the table lacks. That happens at most once in a question."""
        lacks = self.may_lack and self.chance(p)
        self.may_lack &= not lacks
        return lacks

    def pick(self, options: Sequence[int]) -> int:
        if not options:
            raise Unfit
        return self.rng.choice(options)

    def expand(self, rule: str, held_out: bool = False) -> list[Piece]:
        wording = draw_wording(RULES.get(rule) or RULES[rule + self.sign], self.rng, held_out)
        pieces: list[Piece] = []
        for i, part in enumerate(re.split(r"\{(.*?)\}", wording)):
            if i % 2 == 0:
                pieces.append((part, UNUSED))
            elif part in RULES or part + self.sign in RULES:
                pieces += self.expand(part)
            else:
                pieces += self.fill(part)
        return pieces

    def word(self, rule: str) -> str:
        return "".join(text for text, _ in self.expand(rule))

    def fill(self, slot: str) -> list[Piece]:
        if found := re.fullmatch(r"(g|gs|h|v|t)([<>!=]+)", slot):
            name, relation = found.groups()
            if name == "v":
                return [self.number(relation)]
            return [self.date(relation) if name == "t" else self.category(name, relation)]
        if slot == "X":
            return self.name_row(self.row)
        if slot == "Y":
            return self.name_row(self.pick([r for r in range(len(self.schema.rows)) if r != self.row]))
        if slot in ("N", "Ns"):
            return [self.noun(slot == "Ns")]
        if ":" in slot:
            return [self.hint(*slot.split(":"))]
        if slot == "no":
            return [("no", column_label(self.column("E"), "="))]
        if slot == "unknown":
            return [(nonsense(self.rng), UNUSED)]
        return self.title(slot)

    # ---- Columns ----

    def column(self, slot: str, like: str = "") -> int:
        """The slot's column. It is drawn when first needed, differs from the other slots', and is related to `like`."""
        if slot not in self.columns:
            all_columns = self.schema.columns
            categories = [c for c in self.schema.of_kind(TEXT, CODE) if all_columns[c].distinct_share < 0.8]
            codes_too = self.chance(0.1) or "ranked" in like
            numbers = self.schema.of_kind(AMOUNT, CODE) if codes_too else self.schema.of_kind(AMOUNT)
            options = dict(C=numbers, F=numbers, E=numbers, G=categories, D=self.schema.of_kind(DATE))
            options |= dict(A=list(range(len(all_columns))), U=self.schema.of_kind(TEXT, CODE, DATE))
            taken = [] if slot in ("E", "C") and "F" not in self.columns else list(self.columns.values())
            free = [c for c in options[slot] if all_columns[c].words and c not in (*taken, *self.naming)]
            self.columns[slot] = self.pick([c for c in free if not like or c in self.related(like)])
        return self.columns[slot]

    def plain_title(self, c: int) -> list[str]:
        titles = self.table.facts.get("plain_titles")
        return list(written_words(titles[c]) if titles else self.schema.columns[c].words)

    def related(self, text: str) -> list[int]:
        """The columns whose titles have one of these words, or one of its group."""
        words = text.lower().split()
        titles = self.lexicon.titles(self.schema, words)
        links_TK = np.array([self.lexicon.link_titles(word, titles)[:, 0] for word in words])
        return np.flatnonzero((links_TK & (SAME_STEM | RELATED_WORD)).any(0)).tolist()

    def absent(self, text: str) -> str:
        """The text, if neither a title nor a cell has any of its words."""
        stems = [stem(word) for word in text.split()]
        is_value = any(s in column.values_with for s in stems for column in self.schema.columns)
        if is_value or self.related(text):
            raise Unfit
        return text

    def title(self, slot: str) -> list[Piece]:
        """A column, as people call it: by all or some words of its title, or by related ones. Or an absent one."""
        name = slot[0]
        c = self.column(name)
        column = self.schema.columns[c]
        if name in "ACEU" and self.lacks():
            pool = "amount" if column.kind == AMOUNT else "date" if column.kind == DATE else "category"
            drawn = draw(pool, self.rng, 0 if name == "U" else 0.3)
            title = self.absent(" ".join(map(self.vary, drawn.split())))
            if name != "U" and self.chance(0.5 if len(column.words) > 1 else 0.1):  # as "tax rate" for "birth rate"
                title = self.rng.choice([f"{title} {column.words[-1]}"] * 3 + [f"{column.words[0]} {title}"])
            return [(plural(title) if name == "U" else title, MISSING)]
        label = column_label(c, TITLE)
        if slot == "Us":
            return [(plural(self.bare_title(c)), label)]
        if self.chance(0.1):
            return [(column.title, label)]
        words = [self.vary(word) for word in self.shorten_title(c)]
        if len(words) == 2 and self.chance(0.12):
            words = [words[1], self.rng.choice(["of", "", "per", "in", "for"]), words[0]]
        if name in "CE" and self.chance(0.2):
            words = [*words, self.word("unit")] if self.chance(0.6) else [self.word("quality"), *words]
        return [(" ".join(words), label)]

    def hint(self, slot: str, rule: str) -> Piece:
        """Words that stand for a column without naming it, as "where" and "cheapest" do."""
        phrases = RULES.get(rule + self.sign, rule).split("|")
        self.rng.shuffle(phrases)
        for phrase in phrases[:8]:
            if self.related(phrase):
                return phrase, column_label(self.column(slot, phrase), TITLE)
        if not self.lacks(0.1):
            raise Unfit
        self.column(slot)
        return phrases[0], MISSING

    def shorten_title(self, c: int) -> list[str]:
        """Sometimes only some of its words. Those mostly tell it from the other titles."""
        words = self.plain_title(c)
        kept = [word for word in words if self.chance(min(0.5, 2 / len(words)))]
        if self.schema.columns[c].kind == DATE and self.chance(0.6):
            kept = [word for word in words if word not in ("date", "year", "at")]
        others = {word for other in range(len(self.schema.columns)) if other != c for word in self.plain_title(other)}
        content = set(kept) - STOP_WORDS
        is_linked = content and c in self.related(" ".join(content))
        return kept if is_linked and self.chance(0.15 if content <= others else 0.2 + 0.2 * len(words)) else words

    def vary(self, word: str) -> str:
        groups = sorted(self.lexicon.groups.get(stem(word), ()))
        if groups and self.chance(0.25):
            group = self.lexicon.related[self.rng.choice(groups)].split()
            plain = [other for other in group if other.isalpha() and other not in STOP_WORDS and other[-3:] != "est"]
            return word if group[0] in ("where", "who", "size") else self.rng.choice(plain)
        if word.isalpha() and len(word) > 3 and word not in STOP_WORDS and self.chance(0.2):
            root = re.sub("(ion|ment|ing|ed|er|s|e)$", "", word)
            return self.rng.choice([plural(word), word.removesuffix("s"), root + "ed", root + "ing", root + "s"])
        return word

    def bare_title(self, c: int) -> str:
        words = self.plain_title(c)
        bare = [word for word in words if word not in LABEL_WORDS]
        others = [self.plain_title(other) for other in self.schema.of_kind(TEXT) if other != c]
        is_taken = bare in others or [*bare, "name"] in others
        if not bare or is_taken or words[0] in ("first", "last"):
            return " ".join(words)
        return bare[-1] if bare[0] == self.table.facts.get("noun") and self.chance(0.5) else " ".join(bare)

    def noun(self, is_plural: bool) -> Piece:
        """What the rows are. In the singular, it may be any column that labels them, which is then asked for."""
        if not is_plural and self.lacks(0.04):
            return self.absent(draw("category", self.rng)), MISSING
        if not is_plural and self.chance(0.4):
            c = self.schema.namer if self.chance(0.5) else self.pick(self.schema.of_kind(TEXT, CODE, DATE))
            self.columns.setdefault("N", c)
            return self.bare_title(c), UNUSED
        noun = self.table.facts.get("noun", "") if self.chance(0.65) else ""
        if noun:  # "Which order?" asks for the order's name, or else its id
            titled = [c for c in self.schema.of_kind(TEXT, CODE) if set(self.plain_title(c)) - LABEL_WORDS == {noun}]
            if titled and not is_plural:
                self.columns.setdefault("N", titled[-1])
        else:
            noun = draw("noun", self.rng, 0.3)
            if self.related(noun):
                raise Unfit  # it would mean that column
        return plural(noun) if is_plural else noun, UNUSED

    # ---- Values ----

    def value(self, c: int, row: int) -> Piece:
        """A row's cell as people write it, or a value that the column lacks."""
        column = self.schema.columns[c]
        text = column.cells[row].text
        if column.value_R[row] < 0 or len(written_words(text)) not in range(1, 7):
            raise Unfit
        if column.kind == DATE:
            text = self.spell_date(c, row, True)
        elif column.kind != TEXT:
            text = str(self.rng.randrange(10, 20000)) if self.lacks() else text
        elif text.lower() in ("yes", "true"):
            text = " ".join(self.plain_title(c))
        elif self.lacks():
            return self.absent_value(text), MISSING
        elif len(words := text.split()) > 1 and self.chance(0.25):
            text = " ".join(self.rng.choice([words[:1], words[-1:], words[:-1], words[1:]]))
            if text.lower() == self.table.facts.get("noun"):
                raise Unfit
        elif self.chance(0.1):
            text = plural(text)
        if column.kind == TEXT:
            text = self.rng.choice([text, text, text, text.title(), text.lower()])
        return text, column_label(c, "=")

    def absent_value(self, like: str = "") -> str:
        """Nonsense, or a value of other tables; or one that shares a word with a real value, as Dana Smith does."""
        new = self.absent(draw("value", self.rng, 0.75).title())
        words = like.split()
        if words and self.chance(0.45):
            return " ".join(self.rng.choice([[*words[:-1], new], [new, *words[1:]], [new, *words], [*words, new]]))
        return new

    def name_row(self, row: int) -> list[Piece]:
        """By one column if that tells the row from the others, and else by up to three."""
        columns = self.schema.columns
        if not self.naming:
            free = [c for c in self.schema.of_kind(TEXT, CODE, DATE) if c not in self.columns.values()]
            free.sort(key=lambda c: self.rng.random() - columns[c].distinct_share - 0.4 * (c == self.schema.namer))
            alike_R = np.ones(len(self.schema.rows), bool)
            for c in free[:3]:
                if alike_R.sum() > 1 or self.chance(0.08):
                    self.naming.append(c)
                    alike_R &= columns[c].value_R == columns[c].value_R[row]
            names = [c for c in free if columns[c].words[:1] in [("first",), ("last",)]]
            if self.pick(self.naming) in names and self.chance(0.7):
                self.naming = sorted(names)
            self.columns["X"] = self.naming[0]
        pieces: list[Piece] = []
        for c in self.naming:
            if pieces:
                is_name = columns[c].words[-1:] == ("name",)
                pieces.append((" " if is_name else self.rng.choice([" ", " in ", " in ", " for "]), UNUSED))
            elif self.chance(0.75 if columns[c].kind == CODE else 0.08):
                titles = self.bare_title(c), self.table.facts.get("noun", "#"), " ".join(self.plain_title(c))
                pieces.append((self.rng.choice(titles) + " ", UNUSED))
            pieces.append(self.value(c, row))
        if self.chance(0.12):
            before, after = self.rng.choice([("the ", " "), ("", "'s ")])
            return [(before, UNUSED), *pieces, (after + self.table.facts.get("noun", "one"), UNUSED)]
        return pieces

    def category(self, slot: str, relation: str) -> Piece:
        if "G" not in self.columns and self.lacks(0.07):
            return self.absent_value(), MISSING
        c = self.column("G")
        text, label = self.value(c, self.rng.randrange(len(self.schema.rows)) if slot == "h" else self.row)
        if self.schema.columns[c].kind == CODE and self.chance(0.8):
            return f"{self.bare_title(c)} {text}", column_label(c, relation)
        if slot == "gs":
            text = plural(text.lower())
        return text, MISSING if label == MISSING else column_label(c, relation)

    def number(self, relation: str) -> Piece:
        c = self.column("E")
        value = self.rng.choice(self.schema.columns[c].keys_R.tolist())
        if not np.isfinite(value):
            raise Unfit
        if relation != "=":
            value = float(f"{value * self.rng.choice([1, 1, 1, 1, 0.3, 3]):.{self.rng.choice([1, 2])}g}")
        spellings: list[str] = [spell_number(value)] * 4
        if value in range(1, 11):
            spellings.append(CARDINALS[int(value) - 1])
            if relation == "=":
                spellings.append(ORDINALS[int(value) - 1])
        elif value and value % 1000 == 0:
            spellings += [f"{value:,.0f}", f"{value / 1000:.0f}k", f"{value / 1e6:g} million"]
        return self.rng.choice(spellings) + " " + self.word("after number"), column_label(c, relation)

    def date(self, relation: str) -> Piece:
        if not self.schema.of_kind(DATE) and self.lacks(0.25):
            text = self.rng.choice([str(self.rng.randint(1990, 2025)), self.rng.choice(calendar.month_name[1:])])
            return self.absent(text), MISSING
        if "D" not in self.columns and self.chance(0.8):  # unless the question says otherwise, it is the first
            self.columns["D"] = self.target("D")
        c = self.column("D")
        return self.spell_date(c, self.row, False), column_label(c, relation)

    def spell_date(self, c: int, row: int, is_whole: bool) -> str:
        keys_R = self.schema.columns[c].keys_R
        if not np.isfinite(keys_R[row]):
            raise Unfit
        year, month, day = int(keys_R[row] // 10000), int(keys_R[row] // 100 % 100), int(keys_R[row] % 100)
        later = self.rng.randint(1, 30)
        if self.lacks():
            year += later
        if month not in range(1, 13) or np.nanmax(keys_R % 10000) <= 101:
            return str(year)
        name = self.rng.choice([calendar.month_name, calendar.month_name, calendar.month_abbr])[month]
        days = [f"{year}-{month:02}-{day:02}", f"{name} {day}, {year}", f"{day} {name} {year}", f"{name} {day}"]
        whole = days if np.nanmax(keys_R % 100) > 1 else [f"{name} {year}"] * 3 + [f"{year}-{month:02}"]
        periods = [str(year), str(year), name, f"{name} {year}"]
        return self.rng.choice(whole if is_whole or self.chance(0.15) else periods)

    # ---- The question ----

    def roughen(self, pieces: list[Piece]) -> list[Piece]:
        """As people type: with a word more, or without the small words."""
        if self.chance(0.12):
            pieces = [(text if label else re.sub(SMALL_WORDS, "", text), label) for text, label in pieces]
        if self.chance(0.2):
            extra = self.word("filler")
            pieces.insert(self.rng.randint(1, len(pieces)), (f" {extra} ", UNUSED))
        return [(self.word("opening") + " ", UNUSED), *pieces] if self.chance(0.06) else pieces

    def target(self, slot: str, words: Sequence[str] = ()) -> int:
        """The column of a slot, also if the wording has left it out."""
        if slot in self.columns:
            return self.columns[slot]
        if slot == "N":  # "Who?" asks for a person, and not for an id
            namer = self.schema.namer
            people = [c for c in self.related("who") if self.schema.columns[c].has_names]
            return people[0] if people and "who" in words and not self.schema.columns[namer].has_names else namer
        if slot == "D":
            return self.pick(self.schema.of_kind(DATE)[:1])
        amounts = self.schema.of_kind(AMOUNT)
        return self.pick([c for c in self.related("size") if c in amounts] or amounts)

    def write(self, kind: str, held_out: bool) -> tuple[str, QueryExample]:
        _, operation, slots = KINDS[kind]
        pieces = self.roughen(self.expand(kind, held_out))
        text = " ".join("".join(text for text, _ in pieces).split())
        text = text.lower() if self.chance(0.4) else text[:1].upper() + text[1:]
        links = Links(self.table, text, self.lexicon)
        labels = label_words(pieces, links)

        if operation == "extreme":
            operation = "highest" if self.sign == "+" else "lowest"
        columns = [self.target(slot, links.words) for slot in slots.split()] or [NO_TARGET]
        return text, QueryExample(links, OPERATIONS.index(operation), columns[0], columns[-1], labels)


def label_words(pieces: list[Piece], links: Links) -> list[int]:
    """Each word's label. Of a title's or a value's words, only those that were linked to its column get that label."""
    labels: list[int] = []
    text = ""
    for part, label in pieces:
        text += part
        span = range(len(labels), len(written_words(text)))
        if label in (UNUSED, MISSING):
            labels += [label] * len(span)
            continue
        c, role = split_label(label)
        is_linked_T = (links.is_like_title_TK if role == TITLE else links.is_mention_TK)[span.start : span.stop, c]
        if role != TITLE and not is_linked_T.any():
            raise Unfit
        labels += np.where(is_linked_T, label, UNUSED).tolist()
    if len(labels) != len(links.words):
        raise Unfit
    return labels
