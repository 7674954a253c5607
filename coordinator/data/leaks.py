"""Columns that would teach a model its own file: who and when a flow was, or what it is called."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from edge_sdk.common.readers.tables.cells import class_key, number
from edge_sdk.common.readers.tables.table import fold
from protocol.origins import address

BENIGN_LABELS = ("benign", "normal", "benigntraffic")

# On names whose words are joined by "_".
_END = "(src|source|dst|dest|destination|orig|resp|client|server)"
_SOURCE = "(src|source|orig|client)"
_IDENTIFIER = re.compile(
    r"|unnamed_\d+|index|no|u?id|uuid|(flow|row|record|community|pk_seq)_?id|frame_number"
    r"|ts|time|date|date_?time|[sl]time|(.*_)?time_?stamp(_.*)?|frame_time(_epoch|_relative)?"
    r"|(.*_)?(start|end|begin|stop|first|last)_?(time|date|ts|seen|switched)(_[mun]?s)?"
    r"|(.*_)?(time|date|ts)_(start|end|first|last)|flow_(start|end)(_(milli|micro)?seconds)?"
    rf"|(ipv[46]_)?{_END}_?(ip|addr|address|mac|oui)|id_(orig|resp)_h"
    rf"|(.*_)?{_SOURCE}_?(transport_)?(port|pt)|port_{_SOURCE}|(.*_)?sport|sp|id_orig_p"
)
_LABEL_WORDS = re.compile(
    r"(.*_)?(label|attack|malware|threat|anomaly|malicious|intrusion|tactic|technique)s?(_.*)?"
    r"|((sub|traffic)_?)?(type|class|cat|category|family)(_?name|_?id)?|target|y|stage|outcome"
)
_MOMENT = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([t ].*)?|\d\d?([-/.])\d\d?\2\d{4}([t ,].*)?"
    r"|\d\d?/\d\d?/\d\d .*|(\d\d?[- ][a-z]{3}|[a-z]{3} +\d\d?,?)[- ]\d{4}\b.*"
)
_HARDWARE = re.compile(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}")
_YEAR = 365.25 * 86400
_MOST_CLASSES = 100


def identifies(name: str, cells: Counter[str]) -> bool:
    """`cells` are folded, and none is missing."""
    return (
        bool(_IDENTIFIER.fullmatch(_words(name)))
        or mostly(cells, lambda cell: _MOMENT.fullmatch(cell) or _HARDWARE.fullmatch(cell))
        or mostly(cells, address)
        or _counts_from_1970(cells)
    )


def is_second_label(name: str, cells: Sequence[str], labels: Sequence[str]) -> bool:
    """A finer or a coarser one. Its name or its values must say so, as a feature may do as well."""
    pairs = Counter(zip(map(fold, cells), map(class_key, labels), strict=True))
    values = {value for value, _ in pairs}
    if len(values) > _MOST_CLASSES:
        return False
    if _LABEL_WORDS.fullmatch(_words(name)):
        return _decides(pairs, 0) or _decides(pairs, 1)
    harmless = {label for value, label in pairs if value in BENIGN_LABELS}
    others = {label for value, label in pairs if value not in BENIGN_LABELS}
    return bool(harmless) and harmless.isdisjoint(others)


def mostly(cells: Counter[str], test: Callable[[str], object]) -> bool:
    """A majority, so that one typo is reported as a bad row and does not change the column."""
    allowed = cells.total() / 2
    for cell, count in cells.items():
        if not test(cell) and (allowed := allowed - count) <= 0:
            return False
    return bool(cells)


def _words(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))))


def _counts_from_1970(cells: Counter[str]) -> bool:
    """In seconds or finer, within a few years of this century. No measurement keeps so close."""
    try:
        values = [value for cell in cells if (value := number(cell, ";"))]
        least, greatest = min(values), max(values)
    except ValueError:
        return False
    return least < greatest and any(
        30 < least / unit / _YEAR < 100 and greatest - least < 5 * _YEAR * unit
        for unit in (1, 1e3, 1e6, 1e9)
    )


def _decides(pairs: Counter[tuple[str, str]], side: int) -> bool:
    """Whether one side of a pair tells the other, but for a few mistakes."""
    likeliest = {pair[side]: count for pair, count in reversed(pairs.most_common())}
    return sum(likeliest.values()) >= 0.99 * pairs.total()
