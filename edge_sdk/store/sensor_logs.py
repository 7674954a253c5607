"""Take erased flows out of a log that Suricata has finished with."""

import gzip
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from edge_sdk.common.storage.files import put_in_place
from edge_sdk.common.storage.tombstones import Tombstones
from protocol.errors import InvalidInput, StorageFault
from protocol.origins import address, time_of


class _Flow(Struct, frozen=True):
    start: str = ""


class _Event(Struct):
    event_type: str
    timestamp: str = ""
    src_ip: str = ""
    dest_ip: str = ""
    flow: _Flow = _Flow()


_EVENT = msgspec.json.Decoder(_Event)


def purge(log: Path, tombstones: Tombstones) -> int:
    """How many events went. All other lines stay as they are."""
    opened = gzip.open if log.suffix == ".gz" else open
    cleaned, lines, events, purged = log.with_name(f".{log.name}.new"), 0, 0, 0
    try:
        with opened(log, "rb") as source, opened(cleaned, "wb") as target:
            shutil.copymode(log, cleaned)
            for line in source:
                lines, is_barred = lines + 1, False
                with suppress(msgspec.DecodeError, UnicodeError):
                    event, events = _EVENT.decode(line), events + 1
                    began = time_of(event.flow.start or event.timestamp)
                    is_barred = tombstones.refuse(
                        began, address(event.src_ip), address(event.dest_ip)
                    )
                if is_barred:
                    purged += 1
                else:
                    target.write(line)
        if lines and not events:
            raise InvalidInput(f"{log} is no EVE log of Suricata's, so it was left as it is")
        if purged:
            put_in_place(cleaned, log)
    except (OSError, EOFError, zlib.error) as error:
        raise StorageFault(f"cannot rewrite {log}, which stays as it is: {error}") from error
    finally:
        with suppress(OSError):
            cleaned.unlink()
    return purged
