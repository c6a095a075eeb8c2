"""Subtitles in SRT or WebVTT: which words are spoken, and when."""

import contextlib
import html
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import av

from common import UserError, note

MAX_JOINED_SECONDS = 20  # of a clip that is made of overlapping cues
TIMESTAMP = r"(?:(\d+):)?(\d+):(\d+[.,]\d+)"
MARKUP = re.compile(
    r"""</?(?:[bicsuv]|em|font|lang|ruby|span|strong)\b[^<>]*> | <[\d:.]+> | \{\\[^{}]*\}  # tags
    | <rt>[^<>]*(?:</rt>)?  # how the word before is read
    | \[[^\[\]]*\] | 【[^【】]*】 | ［[^［］]*］  # [a sound]
    | \n\n(?:NOTE|STYLE|REGION)\b.*  # WebVTT's other blocks
    | \n\n[^\n]+\n\Z | \n\n\d+\s*\Z | \n\d+\n\Z  # the next cue's name or number""",
    re.VERBOSE | re.DOTALL,
)
# Lyrics, a line break, a change of speaker; and at a line's start: a dash, a NAME: or (a sound).
UNSPOKEN = re.compile(
    r"[♪♫][^♪♫]*[♪♫]?|<br ?/?>|^(?:>>+ ?|- ?(?!\d)|[A-Z][A-Z .]+: ?|[(（][^()（）]*[)）] ?)+|>>+", re.MULTILINE
)
LABEL = re.compile(r"^ ?([^\W\d][\w.'-]*(?: [\w.'-]+){0,2})(?:: |：)", re.MULTILINE)  # as in "Ann Lee: Hello."


class Cue(NamedTuple):
    place: str  # FILE:LINE
    start: float  # seconds
    end: float
    text: str


def read_cues(path: Path, content: str, recording: Path) -> list[Cue]:
    """The spoken cues in a file's content. They do not overlap, and their times count from the sound's start."""
    shown = parse(path, content)
    delay = audio_delay(recording)
    cues = [cue for cue in spoken(unroll(shown)) if re.search(r"\w", cue.text)]
    if wordless := len(shown) - len(cues):
        note(f"{path}: {wordless:,} cue(s) have no new spoken words")
    cues = [cue._replace(start=cue.start - delay, end=cue.end - delay) for cue in join_overlapping(cues)]
    usable = [cue for cue in cues if cue.start >= 0 and not is_doubtful(cue.text)]
    if left_out := len(cues) - len(usable):
        note(f"{path}: {left_out:,} cue(s) are left out: they may hold unspoken words, or start before the sound")
    return usable


def parse(path: Path, content: str) -> list[Cue]:
    """Every cue, with its lines as they are shown."""
    lines = [line.strip() for line in content.split("\n")]
    firsts = [i for i, line in enumerate(lines) if "-->" in line]
    cues = []
    for first, following in itertools.pairwise([*firsts, len(lines)]):
        place = f"{path}:{first + 1}"
        times = [to_seconds(*parts) for parts in re.findall(TIMESTAMP, lines[first])]
        if len(times) < 2:
            raise UserError(f"{place}: cannot read these times; write them as in 00:01:02,500 --> 00:01:04,000")
        body = "\n".join(["", *lines[first + 1 : following], ""])
        text = html.unescape(MARKUP.sub("", body)).strip()
        cues.append(Cue(place, times[0], times[1], "\n".join(" ".join(line.split()) for line in text.split("\n"))))
    return cues


def to_seconds(hours: str, minutes: str, seconds: str) -> float:
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))


def unroll(cues: list[Cue]) -> list[Cue]:
    """Automatic captions roll: most cues show the line before them again, and then a new one. Keep the new ones."""
    pairs = list(itertools.pairwise([[], *(cue.text.split("\n") for cue in cues)]))
    rolling = sum(lines[0] in before and lines[-1] not in before for before, lines in pairs)
    if rolling <= len(cues) / 10:
        return cues
    new_texts = ["\n".join(line for line in lines if line not in before) for before, lines in pairs]
    return [cue._replace(text=text) for cue, text in zip(cues, new_texts, strict=True)]


def spoken(cues: list[Cue]) -> list[Cue]:
    """Each cue as one line of speech. A name before a colon is a speaker's if it opens several lines."""
    texts = [UNSPOKEN.sub(" ", cue.text) for cue in cues]
    counts = Counter(label for text in texts for label in LABEL.findall(text))
    speakers = {label for label, count in counts.items() if count > 1 and is_name(label)}
    texts = [LABEL.sub(lambda match: "" if match[1] in speakers else match[0], text) for text in texts]
    return [cue._replace(text=" ".join(text.split())) for cue, text in zip(cues, texts, strict=True)]


def is_doubtful(text: str) -> bool:
    """Parentheses may hold an aside or describe a sound. A lone label may be a word, as in "Note:", or a name."""
    return bool(re.search("[(（].*[)）]", text)) or any(map(is_name, LABEL.findall(text)))


def is_name(label: str) -> bool:
    """It is capitalised; or short, in a script that has no capitals."""
    has_case = label.lower() != label.upper()
    return label.istitle() if has_case else len(label) <= 4


def join_overlapping(cues: list[Cue]) -> list[Cue]:
    """Cues that overlap become one, as either's words may lie in the time that they share.

    In some automatic captions each cue lingers through the next. A long chain is therefore cut where a cue starts.
    """
    joined: list[Cue] = []
    for cue in sorted(cues, key=lambda cue: cue.start):
        if not joined or cue.start >= joined[-1].end:
            joined.append(cue)
            continue
        last = joined[-1]
        if cue.start > last.start and cue.end - last.start > MAX_JOINED_SECONDS:
            joined[-1:] = [last._replace(end=cue.start), cue]
        else:
            joined[-1] = last._replace(end=max(last.end, cue.end), text=f"{last.text} {cue.text}")
    return joined


def audio_delay(recording: Path) -> float:
    """The seconds by which a video's sound starts after the video itself, whose clock the cues follow."""
    with contextlib.suppress(av.FFmpegError, IndexError, TypeError), av.open(str(recording.resolve())) as container:
        stream: Any = container.streams.audio[0]
        return round(stream.start_time * stream.time_base - container.start_time / av.time_base, 3)
    return 0  # it has no clock; or it cannot be read, which decoding will report
