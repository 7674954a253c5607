"""Show devices each release in the log, and gather their cosignatures."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from coordinator.store.folder import Store
from coordinator.store.records import Member
from protocol.crypto.merkle import Tree
from protocol.model.manifest import Version
from protocol.receipts.checkpoints import Checkpoint, origin_of
from protocol.receipts.log import Entry, Excerpt, ModelReleased, Witnesses, leaf
from protocol.wire.messages import Listed, ReleaseProof, Witnessed

_MOST_CHECKPOINTS = 8  # in a bundle


class Prover:
    """For one release. Its checkpoint ends with it, so that all devices sign the same one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        with store.database.transaction():
            self.release, self._listings = store.release.entry, store.log.listings
            self._log = Tree(store.log.leaves(until=self.release))
        origin = origin_of(store.config.fleet.id, self.release.version.epoch)
        self._checkpoint = Checkpoint(origin, self._log.size, self._log.root)

    def proof(self, member: Member, seen: Witnessed | None) -> ReleaseProof | None:
        """Unless the device has been shown it."""
        if seen and seen.version == self.release.version:
            return None
        log, old_size = self._log, seen.size if seen else 0
        is_same_branch = seen and seen.epoch == self.release.version.epoch
        return ReleaseProof(
            self.release,
            log.size,
            log.proof(log.size - 1),
            self._store.identity.sign(self._checkpoint.text),
            old_size,
            log.consistency(old_size) if is_same_branch else [],
            self._listed(member),
        )

    def hear(self, member: Member, seen: Witnessed | None) -> None:
        member.alarm = seen.alarm if seen else ""
        if not (seen and member.keys and seen.version == self.release.version):
            return
        is_new = member.cosigned != (cosigned := (seen.version, seen.cosignature))
        if is_new and self._checkpoint.is_cosigned(member.keys.signing, seen.cosignature):
            member.cosigned = cosigned

    def _listed(self, member: Member) -> Listed | None:
        places, tree = self._inputs
        if (place := places.get(member.pseudonym)) is None:
            return None
        return Listed(self._listings[place], place, tree.size, tree.proof(place))

    @cached_property
    def _inputs(self) -> tuple[dict[str, int], Tree]:
        places = {listing.device: place for place, listing in enumerate(self._listings)}
        return places, Tree([listing.leaf for listing in self._listings])


def witnesses(
    store: Store, line: list[ModelReleased], request: Entry, groups: Collection[str]
) -> Witnesses:
    """Those that have cosigned any release of a `line`. With `groups`, only theirs."""
    by_release = defaultdict[Version, list[tuple[bytes, bytes]]](list)
    for member in store.members.values():
        if member.cosigned and member.keys and (not groups or member.group in groups):
            by_release[member.cosigned[0]].append((member.keys.signing, member.cosigned[1]))
    cosigned = [each for each in line if each.version in by_release][-_MOST_CHECKPOINTS:]

    def excerpt(release: ModelReleased) -> Excerpt:
        leaves = store.log.leaves(until=release)
        places = (leaves.index(leaf(entry)) for entry in (request, line[0], release))
        origin = origin_of(store.config.fleet.id, release.version.epoch)
        return Excerpt.prove(
            store.identity, origin, leaves, places, sorted(by_release[release.version])
        )

    keys = sorted(key for release in cosigned for key, _ in by_release[release.version])
    return Witnesses(keys, list(map(excerpt, cosigned)))
