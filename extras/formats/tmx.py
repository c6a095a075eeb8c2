"""Read a TMX translation memory: a path in, each unit's texts by language out."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import common
from common import UserError

FORMATTING_CODES = ("bpt", "ept", "it", "ph", "ut")
UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]"  # Thai, Khmer, CJK, ...


def read_units(path: Path, encoding: str | None, regional: Collection[str], limit: int) -> Iterator[dict[str, str]]:
    """Each translation unit, with the header's source language first. A sentence may have `limit` characters."""
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    source_language = ""
    body = ElementTree.Element("body")
    number = 1
    unit_size = 0
    try:
        for text in common.read_text(path, encoding):
            if unit_size > 3 * limit:  # two sentences and their markup
                raise UserError(f"{path}: unit {number} is longer than {limit:,} characters; split it")
            unit_size += len(text)
            parser.feed(text)
            for event, element in parser.read_events():
                if tag_of(element) == "header":
                    source_language = element.get("srclang", "").lower()
                elif tag_of(element) == "body":
                    body = element
                elif tag_of(element) == "tu" and event == "end":
                    yield unit_texts(element, source_language, regional)
                    number += 1
                    unit_size = 0
                    body.clear()  # or the whole file would pile up in memory
        parser.close()
    except ElementTree.ParseError as error:
        raise UserError(f"{path}:{error.position[0]}: not valid XML ({error}); fix it") from None
    except RecursionError:
        raise UserError(f"{path}: unit {number} has hundreds of nested tags; remove them") from None


def unit_texts(unit: ElementTree.Element, source_language: str, regional: Collection[str]) -> dict[str, str]:
    """en-US and en-GB are both called en, unless the unit has both, or `regional` asks for one by its full name."""
    texts = {}
    for variant in unit.findall("{*}tuv"):
        code = variant.get("{http://www.w3.org/XML/1998/namespace}lang") or variant.get("lang") or "unknown"
        texts[code.lower()] = segment_text(variant.find("{*}seg"))
    variants = Counter(map(without_region, texts))
    language = without_region(source_language)
    codes = sorted(texts, key=lambda code: (code != source_language, without_region(code) != language))
    distinct = {code for code in codes if code in regional or variants[without_region(code)] > 1}
    return {code if code in distinct else without_region(code): texts[code] for code in codes}


def segment_text(element: ElementTree.Element | None) -> str:
    """A segment's text, without its document's formatting codes. A lone code between two words becomes a space."""
    if element is None or tag_of(element) in FORMATTING_CODES:
        return ""
    text = element.text or ""
    for child in element:
        tail = child.tail or ""
        is_break = tag_of(child) == "ph" and re.match(rf"[\w.,:;!?)](?!{UNSPACED})\w", text[-1:] + tail[:1])
        text += (" " if is_break else segment_text(child)) + tail
    return text


def tag_of(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]  # without its namespace


def without_region(code: str) -> str:
    return re.split("[-_]", code)[0]
