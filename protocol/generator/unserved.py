"""Reads the table of reasons why functions are not served."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_TABLE = Path(__file__).parent.parent / "tables/unserved.table"


@dataclass(frozen=True)
class Reason:
    words: str = ""
    graphics: bool = False


@cache
def _rules() -> list[tuple[re.Pattern[str], Reason]]:
    rules: list[tuple[re.Pattern[str], Reason]] = []
    graphics, words = False, ""
    for line in _TABLE.read_text().splitlines():
        if line.startswith("["):
            graphics = line.strip() == "[graphics]"
        elif line.startswith(">"):
            words = line[1:].strip()
        elif not line.startswith("#"):
            rules += [(re.compile(pattern), Reason(words, graphics)) for pattern in line.split()]
    return rules


def reason(symbol: str) -> Reason:
    """Its words are empty if the table does not explain the symbol."""
    plain = re.sub(r"_pt(sz|ds)$", "", symbol)
    return next((found for pattern, found in _rules() if pattern.fullmatch(plain)), Reason())
