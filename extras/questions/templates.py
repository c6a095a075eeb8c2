"""Template questions for the paper's head and the cell head, with answers computed from the table."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common import UserError

from .tables import Question, Table, add_up, data_rows, naming_columns, spell_number
from .words import STOP_WORDS, fold

KINDS = ("lookup", "comparison", "aggregation", "count", "difference", "sum")
CELL_KINDS = KINDS[:3]  # these have a cell for their answer

# The wordings were written by a language model, and no speaker has checked the Kinyarwanda ones.
# X and Y name rows by their cells in the column N. C is the column that is asked about, and V one of its values.
# MORE, MOST and OVER are words for a direction: 1 is upwards, -1 downwards, and 0 equal. [a/b] is either a or b.
# A wording that starts with * is held out: it is used for scoring, and never for training.
TEMPLATES = {
    "kinyarwanda": {
        "lookup": """
            {X} ifite {C} [ingahe/zingahe/bangahe]?
            |[Vuga/Tanga/Erekana/Mbwira/Shaka/Andika] {C} [ya/muri/kuri] {X}.
            |Ni iki gishushanyo {C} cy'{X}?
            |{C} ya {X} ni [iyihe/ingahe/iki]?
            |{X}: {C}?
            |{C} ya {N} {X} ni iyihe?
            |[Ndashaka/Nifuza] kumenya {C} ya {X}.
            |Ni iyihe {C} [ya/ifitwe na] {X}?
            |{X} [igira/yagize] {C} ingana iki?
            |Iyo {N} ari {X}, {C} ni iyihe?
            |*Muri {X} hari {C} ingahe?
            |*Wambwira {C} {X} ifite?
            |*Kuri {X}, {C} ingana ite?""",
        "comparison": """
            Ni {X} cyangwa {Y} [ifite/igira/yagize] {C} {MORE}?
            |{C} {MORE}: {X} cyangwa {Y}?
            |Hagati ya {X} na {Y}, ni [iyihe ifite/nde ufite/iki gifite] {C} {MORE}?
            |[Ni iyihe ifite/Ni nde ufite] {C} {MORE}, {X} cyangwa {Y}?
            |Gereranya {X} na {Y}: ni iyihe ifite {C} {MORE}?
            |*Muri {X} na {Y}, {C} {MORE} iri he?
            |*Ese {C} {MORE} ni iya {X} cyangwa iya {Y}?""",
        "aggregation": """
            Ni [iki gifite/nde ufite/iyihe ifite] {C} {MOST} [cyane/muri bose/kurusha izindi/kurusha abandi]?
            |Ni akarere kahe [kagira/gafite] {C} {MOST} cyane?
            |Ni iyihe {N} ifite {C} {MOST} [cyane/muri zose]?
            |[Vuga/Erekana/Shaka] {N} ifite {C} {MOST} cyane.
            |Ni he hari {C} {MOST} [cyane/kurusha ahandi]?
            |*{C} {MOST} kurusha izindi iri he?
            |*Muri zose, {N} igira {C} {MOST} ni iyihe?""",
        "count": """
            Ni [bingahe bifite/bangahe bafite/zingahe zifite/ingahe ifite/kangahe gifite] {C} {OVER} {V}?
            |Ni [uturere tungahe dufite/imirongo ingahe ifite/ibintu bingahe bifite] {C} {OVER} {V}?
            |[Bara/Vuga umubare wa] [ibifite/{N} zifite] {C} {OVER} {V}.
            |Ni inshuro zingahe {C} iri {OVER} {V}?
            |Hari {N} zingahe zifite {C} {OVER} {V}?
            |*Ibifite {C} {OVER} {V} ni bingahe?
            |*{C} {OVER} {V} iboneka kangahe?""",
        "difference": """
            [Ni irihe tandukaniro/Vuga ikinyuranyo] [rya/cya] {C} hagati ya {X} na {Y}?
            |{X} na {Y} [bitandukaniye/birutanwa] kuri {C} ingahe?
            |{C}: ikinyuranyo cya {X} na {Y} ni ikihe?
            |*Hagati ya {X} na {Y}, itandukaniro rya {C} ringana iki?""",
        "sum": """
            [Vuga/Bara/Ni ikihe] igiteranyo cya {C} [cyose/muri rusange/]?
            |Teranya {C} [zose/ya {X} na {Y}].
            |{X} na {Y} [hamwe/byombi] bifite {C} ingahe?
            |Igiteranyo cya {C} [ya {X} na {Y}/] ni ikihe?
            |*{C} zose hamwe zitanga ikihe giteranyo?
            |*Kuri {X} na {Y} hamwe, {C} ingana iki?""",
        "MORE1": "nyinshi|nini|iri hejuru|benshi|byinshi",
        "MORE-1": "nke|ntoya|nto|iri hasi|bake|bike",
        "MOST1": "nyinshi|nini|iri hejuru|benshi|byinshi",
        "MOST-1": "nke|ntoya|nto|iri hasi|bake|bike",
        "OVER1": "hejuru ya|irenze|iruta|isumba",
        "OVER-1": "munsi ya|itageze kuri|hasi ya",
        "OVER0": "ingana na|ihwanye na|ari",
        "OVER1 or equal": "nibura|byibuze",
        "OVER-1 or equal": "itarenze",
    },
    "none": {
        "lookup": """
            [What is/What was/What's/Give/Give me/Tell me/Show/Find/Look up/I need] the {C} [of/for/in] {X}[?/]
            |[What/Which] {C} [does/did] {X} [have/get/show]?
            |{X}: {C}?
            |{C} [of/for] {X}
            |[What is/Give/] {X}'s {C}?
            |How [many/much] {C} [does/did] {X} [have/get/score]?
            |How many {C} [are there/were there/are] [in/for/at] {X}?
            |[What is the/Which] {C} [when/where/if] [the/] {N} is {X}?
            |[For/In] [{N}/] {X}, what [is/was] the {C}?
            |{X} [has/had] [what/how many/which] {C}?
            |What is the number of {C} [in/for/of] {X}?
            |Which {C} has {N} {X}?
            |*Do you know what {X} has for {C}?
            |*I wonder how many {C} go with {X}.
            |*Under {C}, what is listed for {X}?""",
        "comparison": """
            [Which/Who/Which {N}/Which one] [has/had/got] [the/a/] {MORE} {C}, {X} or {Y}?
            |[Between/Of/Out of] {X} and {Y}, [whose {C} is {MORE}/who has {MORE} {C}/which has the {MORE} {C}]?
            |[Does/Did] {X} or {Y} have [a/the/] {MORE} {C}?
            |[Is/Was] the {C} {MORE} [in/for] {X} or [in/for/] {Y}?
            |{X} [or/vs/versus] {Y}: [which has/] {MORE} {C}?
            |Compare {X} [and/with] {Y}. Which has {MORE} {C}?
            |*Who comes out {MORE} on {C}: {X} or {Y}?
            |*Looking at {X} and {Y}, tell me the one with {MORE} {C}.""",
        "aggregation": """
            [Which/Who/Which {N}/What {N}/Which one] [has/had/got/shows] the {MOST} [number of/] {C}[ of all/ overall/]?
            |Where [is/was] the {C} [the/] {MOST}?
            |[Name/Find/Show/Give me/What is] the [one/{N}] with the {MOST} {C}.
            |Whose {C} is [the/] {MOST}?
            |{MOST} {C}?
            |[In/For] which {N} [is/was] the {C} {MOST}?
            |The {MOST} {C} [belongs to/is in] [whom/which {N}]?
            |Who [won/scored/made/ranks] {MOST} [in/by/] {C}?
            |*Of them all, who comes out {MOST} on {C}?
            |*I wonder which {N} recorded the {MOST} {C}.""",
        "count": """
            How many [rows/entries/{N}/of them/] [have/had/show/got] [a/] {C} {OVER} {V}?
            |How many [rows/{N}/] [have/had] {OVER} {V} {C}?
            |[Count/What is the number of] [the rows/{N}] with {C} {OVER} {V}.
            |How [often/many times] [is/was] the {C} {OVER} {V}?
            |How many {N} are there [with/where] {C} {OVER} {V}?
            |[In/For] how many [rows/cases/{N}] is {C} {OVER} {V}?
            |Number of [rows/{N}] whose {C} is {OVER} {V}?
            |*{C} is {OVER} {V} for how many of them?
            |*Tell me how many {N} came in with {OVER} {V} for {C}.""",
        "difference": """
            [What is/What was/Give/Find] the [difference/gap] in {C} between {X} and {Y}?
            |How [far apart/different] are {X} and {Y} [in/on] {C}?
            |By how [much/many] do the {C} of {X} and {Y} differ?
            |How [many/much] [more/fewer/less] {C} [does/did] {X} have than {Y}?
            |{C}: difference [of/between] {X} and {Y}
            |*Between {X} and {Y}, how big is the {C} difference?
            |*{X} and {Y} differ by how many {C}?""",
        "sum": """
            [What is/What was/Give/Find] the [total/sum of/sum of all/total number of/combined] {C}?
            |[What is/Give] the [total/combined/sum of the] {C} [of/for] {X} and {Y}?
            |Add up [the/all the] {C}[ of {X} and {Y}/].
            |How [many/much] {C} [are there/do {X} and {Y} have] [in total/altogether/in all/combined/together]?
            |*Taken together, what {C} do {X} and {Y} reach?
            |*In total, what do the {C} come to?""",
        "MORE1": "higher|larger|more|greater|bigger|longer",
        "MORE-1": "lower|smaller|less|fewer|shorter",
        "MOST1": "highest|largest|most|greatest|biggest|top|maximum|longest",
        "MOST-1": "lowest|smallest|least|fewest|minimum|shortest",
        "OVER1": "above|over|more than|greater than|higher than|larger than|exceeding",
        "OVER-1": "below|under|less than|fewer than|lower than|smaller than",
        "OVER0": "equal to|exactly|of",
        "OVER1 or equal": "at least|no less than|no fewer than",
        "OVER-1 or equal": "at most|no more than|up to",
    },
}


def draw_wording(wordings: str, rng: random.Random, held_out: bool = False) -> str:
    choices = [wording.strip() for wording in wordings.split("|")]
    wording = rng.choice([choice.lstrip("*") for choice in choices if choice.startswith("*") == held_out])
    return re.sub(r"\[(.*?)\]", lambda options: rng.choice(options[1].split("/")), wording)


def loosen(wording: str, rng: random.Random) -> str:
    """The wording with its two parts swapped, and with nonsense words put in, so that other wordings are understood."""
    words = wording.rstrip("?.").split()
    cuts = [i for i, word in enumerate(words) if not word.startswith(("{V}", "many", "much"))]
    cut = rng.choice(cuts)
    words = words[cut:] + words[:cut]
    for _ in range(rng.randint(0, 4)):
        nonsense = "".join(rng.choices("aeioukmnrst", k=6))
        words.insert(rng.randint(0, len(words)), rng.choice([nonsense, rng.choice(sorted(STOP_WORDS))]))
    return " ".join(words)


def make_question(
    table: Table,
    kind: str,
    sign: int,
    rng: random.Random,
    templates: dict[str, str],
    rows: int,
    held_out: bool = False,
    loose: bool = False,
) -> Question | None:
    """A template question with one answer, about at most `rows` random rows; or None, if this draw has none."""
    wording = draw_wording(templates[kind], rng, held_out)
    if loose:
        wording = loosen(wording, rng)
    namers = naming_columns(table)
    shows_namer = "{N}" in wording or "{X}" in wording  # otherwise nothing tells which column names the rows
    namer = rng.choice(namers) if shows_namer and rng.random() < 0.4 else namers[0]
    if rows:
        table = sample_rows(table, rows, rng)

    header = table.rows[0]
    named = uniquely_named_rows(table, namer)
    columns = [c for c in uniquely_titled_columns(table) if c != namer]
    if kind == "count" and rng.random() < 0.3:
        sign = 0
    counts_text = kind == "count" and sign == 0 and rng.random() < 0.7  # as in "How many have a Colour of red?"
    if kind != "lookup":
        columns = [c for c in columns if (table.facts["types"][c] == "NUMERIC") != counts_text]
    if not (columns and named) or ("{N}" in wording and not header[namer].text):
        return None
    column = rng.choice(columns)
    x = rng.choice(named)
    y = rng.choice(named)
    or_equal = kind == "count" and sign != 0 and rng.random() < 0.3

    asked_rows = [x, y] if "{Y}" in wording else data_rows(table)
    values = {r: value for r in asked_rows if (value := table.rows[r][column].value) is not None}
    gold = None
    needs_numbers = kind != "lookup" and not counts_text
    if table.rows[x][column].is_null or (needs_numbers and (len(values) < 2 or x not in values)):
        return None
    count = 0
    if kind == "lookup":
        gold = x, column
    elif counts_text:
        count = sum(fold(table.rows[r][column].plain) == fold(table.rows[x][column].plain) for r in asked_rows)
    elif kind in CELL_KINDS:
        best = max(sign * value for value in values.values())
        winners = [r for r in values if sign * values[r] == best]
        if len(winners) > 1 or winners[0] not in named:
            return None
        gold = winners[0], namer
    elif kind == "count":
        signs = (sign, 0) if or_equal else (sign,)
        count = sum(np.sign(value - values[x]) in signs for value in values.values())

    if gold:
        answer = table.rows[gold[0]][gold[1]].text
    elif kind == "count":
        answer = str(count)
    else:
        result = abs(add_up([values[x], -values[y]])) if kind == "difference" else add_up(values.values())
        answer = spell_number(result)

    direction = f"{sign} or equal" if or_equal else sign
    slots = {name: draw_wording(templates.get(f"{name}{direction}", ""), rng) for name in ("MORE", "MOST", "OVER")}
    slots.update(X=table.rows[x][namer].text, Y=table.rows[y][namer].text, V=table.rows[x][column].text)
    text = " ".join(wording.format(C=header[column].text, N=header[namer].text, **slots).split())
    return Question(table, text, kind, gold, (answer,))


def sample_rows(table: Table, most: int, rng: random.Random) -> Table:
    """A smaller table: the header, 2 to `most` random rows, and the last row of totals if there is one."""
    candidates = data_rows(table)
    count = rng.randint(2, max(2, most))
    kept = rng.sample(candidates, min(count, len(candidates)))
    kept += table.facts.get("totals", [])[-1:]
    totals = [len(kept)] if "totals" in table.facts else []
    rows = [table.rows[r] for r in [0, *kept]]
    return replace(table, rows=rows, facts=table.facts | {"totals": totals}, whole=table)


def uniquely_named_rows(table: Table, namer: int) -> list[int]:
    """The rows that a question can refer to by their cell in the column `namer`."""
    names = [row[namer].plain for row in table.rows]
    counts = Counter(names[1:])
    return [r for r in data_rows(table) if counts[names[r]] == 1 and not table.rows[r][namer].is_null]


def uniquely_titled_columns(table: Table) -> list[int]:
    """The columns that a question can refer to by their title."""
    header = table.rows[0]
    counts = Counter(cell.plain for cell in header)
    return [c for c, cell in enumerate(header) if cell.text and counts[cell.plain] == 1]


def template_question(
    tables: Sequence[Table],
    seed: object,
    language: str,
    rows: int = 0,
    larger: float = 0.5,
    kinds: Sequence[str] = CELL_KINDS,
    held_out: bool = False,
    loose: bool = False,
) -> Question:
    """Each kind is as likely as the others, if the tables allow it. `larger` is the fraction that asks upwards."""
    rng = random.Random(str(seed))
    sign = 1 if rng.random() < larger else -1
    for kind in (rng.choice(kinds), "lookup"):
        for _ in range(200):
            table = rng.choice(tables)
            if question := make_question(table, kind, sign, rng, TEMPLATES[language], rows, held_out, loose):
                return question
    raise UserError(f"no question can be made of {len(tables)} table(s); they need a column that names their rows")
