"""Flows from a log that comes in pieces, whose heading may have been left in an earlier file."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from edge_sdk.common.readers.flows import Batch, batches, header_score, reading_for
from edge_sdk.common.readers.following.tail import Piece, Tail
from edge_sdk.common.readers.formats import table_of
from edge_sdk.common.readers.lines import BadRow, Line, OnBadRow, lines_in, refuse, sound
from edge_sdk.common.readers.reading import Reading, Remarks
from edge_sdk.common.readers.sensors.packets import is_capture
from protocol.errors import InvalidInput
from protocol.model.encoder import Schema

log = logging.getLogger("rescind.readers")

Opened = tuple[list[str], Iterator[Batch]]  # the heading is whole once the batches are read


class Pieces:
    """Without a `tail` they come from a pipe, which no rotation can tear."""

    def __init__(self, schema: Schema, on_bad_row: OnBadRow, tail: Tail | None = None) -> None:
        self._schema, self._on_bad_row, self._tail = schema, on_bad_row, tail
        self._reading = reading_for(schema, self._bad_row)
        self._source = ""

    def batches(self, piece: Piece) -> Iterator[Batch]:
        cursor, data, self._source = piece.cursor, piece.data, piece.source
        if not cursor.lines and is_capture(data):
            raise InvalidInput(f"{piece.source} is a packet capture; give it as a file, once whole")
        if piece.torn:
            heading = cursor.heading or self._earlier_heading(piece)
            if data and self._tried(piece.torn + data.partition(b"\n")[0], heading) is not None:
                data = piece.torn + data
            elif (alone := self._tried(piece.torn, heading)) is not None:
                yield from alone
            else:
                log.warning("%s: a rotation cut a line short, and its flow is lost", piece.source)
        texts = lines_in(data)
        lines = list(sound(piece.source, enumerate(texts, cursor.lines + 1), self._bad_row))
        cursor.lines += len(texts)
        if any(text.strip() for _, text in lines):
            yield from self._read(piece, lines)
            self._reading.remarks.say(piece.source)

    def conclude(self, source: str) -> None:
        self._reading.remarks.conclude(source)

    def _read(self, piece: Piece, lines: list[Line]) -> Iterator[Batch]:
        try:
            try:
                heading, found = self._opened(piece.cursor.heading, lines, self._reading)
            except InvalidInput:
                if piece.cursor.heading or not (earlier := self._earlier_heading(piece)):
                    raise
                heading, found = self._opened(earlier, lines, self._reading)
            yield from found
        except InvalidInput as error:
            # At first it shows the wrong file. Later, to stop would miss all flows from here on.
            has_read = self._tail and any(each.heading for each in self._tail.cursors)
            may_be_torn = self._tail and lines[-1][0] == 1
            if isinstance(error, BadRow) or not (has_read or may_be_torn):
                raise
            if may_be_torn:
                self._bad_row(BadRow.at(piece.source, 1, "it is neither a heading nor a flow"))
            else:
                self._on_bad_row(BadRow(f"{len(lines):,} lines, since {error}"))
        else:
            piece.cursor.heading = heading

    def _opened(self, heading: list[str], lines: list[Line], reading: Reading) -> Opened:
        headed = itertools.chain(((0, text) for text in heading), lines)
        table = table_of(self._source, headed, header_score(self._schema), reading)
        return table.heading, batches(table, self._schema, reading)

    def _tried(self, line: bytes, heading: list[str]) -> list[Batch] | None:
        reading = replace(self._reading, on_bad_row=refuse, remarks=Remarks())
        try:
            lines = list(sound(self._source, enumerate(lines_in(line), 1), refuse))
            return list(self._opened(heading, lines, reading)[1])
        except InvalidInput:
            return None

    def _earlier_heading(self, piece: Piece) -> list[str]:
        """A writer does not repeat it when its file is truncated."""
        if not self._tail:
            return []
        earlier = itertools.takewhile(lambda each: each is not piece.cursor, self._tail.cursors)
        if headings := [each.heading for each in earlier if each.heading]:
            return headings[-1]
        reading = replace(self._reading, on_bad_row=lambda _: None, remarks=Remarks())
        for beginning in self._tail.beginnings():
            with suppress(InvalidInput):
                heading, found = self._opened([], list(enumerate(lines_in(beginning), 1)), reading)
                next(found, None)
                return heading
        return []

    def _bad_row(self, problem: BadRow) -> None:
        if self._tail and problem.line == 1:
            log.warning("%s; a rotation may have cut off its beginning", problem)
        else:
            self._on_bad_row(problem)
