"""Find the flows of a source that a device already holds under another class."""

from collections import defaultdict

from edge_sdk.common.readers.admission import Relabelling
from edge_sdk.store.rows import BY_FILE, BY_LABEL, Rows, Staged, unpacked
from protocol.origins import NOWHERE

_PAGE = 512


def relabel(rows: Rows, staged: Staged, *, is_allowed: bool) -> int:
    """Give them the source's class, or raise. Returns how many there are.

    Equal features alone make no flow the same. Its origin must be equal too, or else the whole
    source must be held already. Rows that were only sampled give way unasked.
    """
    labels, is_all_held = rows.names.register(staged.names), _note_disputed(rows, staged)
    chosen, flows = dict[bytes, int](), set[int]()
    for number, digest, index, *origin, held_as, is_sampled in staged.connection.execute(
        "SELECT rows.rowid, digest, rows.label, time, source, destination, disputed.label, sampled "
        "FROM rows JOIN disputed USING (digest)"
    ):
        if (*origin,) == NOWHERE or not rows.origins.copies(digest, held_as):
            is_same = is_all_held
        else:
            is_same = any(each.label == held_as for each in rows.origins.of(digest, (*origin,)))
        if is_same or is_sampled:
            chosen[digest] = labels[index]
        if is_same and not is_sampled:
            flows.add(number)
    if flows and not is_allowed:
        raise Relabelling(len(flows))
    for digest, label in chosen.items():
        numbers, words = zip(*rows.under([digest], "numbers, words")[:1], strict=True)
        rows.correct(unpacked(numbers, words), label, by=BY_FILE)
    return len(flows)


def _note_disputed(rows: Rows, staged: Staged) -> bool:
    """List each class that the source no longer gives some features. Returns if none are new."""
    staging, labels, is_all_held = staged.connection, rows.names.register(staged.names), True
    staging.execute("CREATE TABLE disputed (digest, label, sampled, PRIMARY KEY (digest, label))")
    if not rows.distinct():
        return False
    found = staging.execute("SELECT digest, group_concat(DISTINCT label) FROM rows GROUP BY 1")
    while page := dict(found.fetchmany(_PAGE)):
        held = defaultdict(list)
        for digest, *row in rows.under(list(page), "digest, label, corrected, sampled > 0"):
            held[digest].append(row)
        is_all_held &= len(held) == len(page)
        staging.executemany(
            "INSERT INTO disputed VALUES (?, ?, ?)",
            [
                (digest, label, is_sampled)
                for digest, forms in held.items()
                for label, corrected, is_sampled in forms
                if corrected != BY_LABEL
                if all(labels[int(index)] != label for index in page[digest].split(","))
            ],
        )
    return is_all_held
