"""Splits a text of `SPEAKER:` headed speeches into speakers and words."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from tff_fl.data.files import NAME_THE_ENCODING, read_text

MAX_BYTES = 2**27
_HEADING = re.compile(r"(?=[^:]*\w)([^:]{1,60}?) ?: ?(.*)")
_FORM = "start each speech with a line such as 'ROMEO:', and leave one empty line after it ends"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}\N{MODIFIER LETTER APOSTROPHE}"


class Speech(NamedTuple):
    speaker: str
    words: list[str]


class _Line(NamedTuple):
    number: int
    text: str
    opens_paragraph: bool
    name: str | None  # What stands before a colon, if it could be a name.
    rest: str


def read_script(path: Path, notes: list[str], encoding: str) -> list[Speech]:
    """The speeches that have any words, in order."""
    # Words take far more memory than the cells of a table, so the limit is lower.
    text = _regular(read_text(path, MAX_BYTES, encoding))
    if "\0" in text:
        raise ValueError(
            f"{path} is not {encoding} text; save the file as UTF-8, or {NAME_THE_ENCODING}."
        )
    separators = {
        ord(character): " "
        for character in set(text) - {"'"}
        if unicodedata.category(character)[0] not in "LMN"
    }

    def words(lines: list[str]) -> list[str]:
        pieces = " ".join(lines).translate(separators).casefold().split()
        return [word for piece in pieces if (word := piece.strip("'"))]

    speeches = [Speech(name, words(lines)) for name, lines in _headed(path, _lines(text), notes)]
    if silent := sum(not speech.words for speech in speeches):
        notes.append(f"Speeches without a word, which are left out: {silent}.")
    speeches = [speech for speech in speeches if speech.words]
    if (speakers := len({speech.speaker for speech in speeches})) < 2:
        raise ValueError(f"{path} has {'only one' if speakers else 'no'} speaker; {_FORM}.")
    return speeches


def _regular(text: str) -> str:
    """One spelling for what looks alike, and no invisible marks such as soft hyphens."""
    invisible = {ord(c): "" for c in set(text) if unicodedata.category(c) == "Cf"}
    apostrophes = dict.fromkeys(map(ord, _APOSTROPHES), "'")
    return unicodedata.normalize("NFKC", text.translate(invisible | apostrophes))


def _lines(text: str) -> list[_Line]:
    lines, after_empty = [], True
    for number, raw in enumerate(re.split(r"\r*\n|\r", text), start=1):
        line = " ".join(raw.split())
        if line:
            heading = _HEADING.fullmatch(line)
            name, rest = (heading[1], heading[2]) if heading else (None, "")
            lines.append(_Line(number, line, after_empty, name, rest))
        after_empty = not line
    return lines


def _headed(path: Path, lines: list[_Line], notes: list[str]) -> list[tuple[str, list[str]]]:
    """Verse has colons too, so only the start of a paragraph can introduce a speaker."""
    line_by_line = all(line.rest for line in lines)
    openings = [line for line in lines if line.name and (line.opens_paragraph or line_by_line)]
    inline = 2 * sum(bool(line.rest) for line in openings) > len(openings)
    speakers = {line.name for line in openings if inline or not line.rest}

    speeches: list[tuple[str, list[str]]] = []
    for at, line in enumerate(lines):
        placed_as_heading = line.opens_paragraph or inline or not line.rest
        if line.name and line.name in speakers and placed_as_heading:
            if at and not speeches:
                notes.append(f"Lines before the first speaker, which are left out: {at}.")
            speeches.append((line.name, [line.rest]))
        elif speeches and line.opens_paragraph:
            raise ValueError(
                f"{path}, line {line.number}: {line.text[:40]!r} follows an empty line and names "
                "no speaker; join it to its speech, head it with a line such as 'ROMEO:', or "
                "remove it."
            )
        elif speeches:
            speeches[-1][1].append(line.text)
    return speeches
