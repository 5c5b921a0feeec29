"""Documents in text files that mark them: FASTA's sequences and wikiextractor's articles."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pretrain.data.read.streams import BLOCK, open_text
from pretrain.errors import UserError

_DOC = re.compile(r'<doc id=.* title="(.*?)"[^"]*>')


def fasta(path: Path, encoding: str) -> Iterator[tuple[str, bool]]:
    """Each record's residues in capitals, without its header. Lower case only marks repeats or uncertainty."""
    parts: list[str] = []
    size, has_header, in_note, at_start = 0, False, False, True
    with open_text(path, encoding) as file:
        for line in iter(partial(file.readline, BLOCK), ""):  # a chromosome may stand on one line
            if at_start:
                in_note = line.lstrip().startswith((">", ";"))
                if line.lstrip().startswith(">"):
                    if has_header:
                        yield "".join(parts).upper(), True
                    parts, size, has_header = [], 0, True
            at_start = line.endswith("\n")
            if not in_note and (residues := "".join(line.split())):
                if not has_header:
                    raise UserError(f"{path} is not FASTA, which begins with a > line: it begins {line[:40]!r}")
                parts.append(residues)
                if (size := size + len(residues)) >= BLOCK:
                    yield "".join(parts).upper(), False
                    parts, size = [], 0
    if has_header:
        yield "".join(parts).upper(), True


def wikiextractor(path: Path, encoding: str) -> Iterator[tuple[str, bool]]:
    """Each article without its tags and its title, as the same program's --json gives it."""
    lines: list[str] | None = None
    title = ""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if lines is not None and line.strip() == "</doc>":
                is_titled = lines and _unescape(lines[0].strip()) == _unescape(title)
                yield _unescape("".join(lines[bool(is_titled) :]).strip("\n")), True
                lines = None
            elif lines is not None:
                lines += [line] * bool(lines or line.strip())
            elif opening := _DOC.match(line.strip()):
                lines, title = [], opening[1]
            elif line.strip():
                raise UserError(f'{path}, line {number} is not inside one of wikiextractor\'s <doc id="..."> tags')
    if lines is not None:
        raise UserError(f"{path} is cut short: its last article has no </doc>")


def _unescape(text: str) -> str:
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", '"').replace("&amp;", "&")
