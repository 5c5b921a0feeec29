"""The text that an HTML page shows, menus included.

`html.parser` is not used. On broken pages its output differs between patch releases of Python, which would change a
stored run's documents, and its time can be quadratic. Here an unclosed tag or comment runs to the end, as in a browser.
"""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from pretrain.data.read.delimited import LARGEST
from pretrain.data.read.streams import open_text
from pretrain.errors import UserError

_ATTRIBUTES = r"""(?:[^>=]++|=\s*+"[^"]*+"|=\s*+'[^']*+'|=)*+"""
_END = r"(?:>|\Z)"
_MARKUP = re.compile(
    r"<(?:!--(?:-?>|.*?(?:--!?>|\Z))"
    rf"|(?P<unseen>script|style|title|noscript|template|iframe|svg)(?![\w-]){_ATTRIBUTES}(?<!/)>"
    rf".*?(?:</(?P=unseen)(?![\w-])[^>]*+{_END}|\Z)"
    rf"|/?(?P<tag>[a-z][^\s/>]*+){_ATTRIBUTES}{_END}"
    rf"|[!?/][^>]*+{_END})",
    re.DOTALL | re.IGNORECASE,
)
# These may stand inside a word. Every other tag parts two.
_INLINE = re.compile(r"a|abbr|b|big|cite|code|del|em|font|i|ins|kbd|mark|q|s|small|span|strong|su[bp]|tt|u|var|wbr")
_HUGE_NUMBER = re.compile(r"&#\d{20,};?")  # `html.unescape` fails on thousands of digits


def page(path: Path, encoding: str) -> Iterator[tuple[str, bool]]:
    with open_text(path, encoding) as file:
        if len(source := file.read(LARGEST)) == LARGEST:
            raise UserError(f"{path} is too large for one HTML page: save each page as a file, or their text as .jsonl")
    text = _MARKUP.sub(lambda found: "" if _is_inline(found) else "\n", source)
    yield html.unescape(_HUGE_NUMBER.sub("\ufffd", text)).strip(), True


def _is_inline(found: re.Match[str]) -> bool:
    return bool(_INLINE.fullmatch(found["tag"].lower())) if found["tag"] else not found["unseen"]
