"""What a person has said of flows, by `label`. It lasts as long as their rows are held."""

from edge_sdk.store.folder import DeviceStore
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes


def labelled_benign(store: DeviceStore, flows: Flows, classes: Classes) -> list[str | None]:
    """For each flow, the benign class that it was given."""
    if not store.database.execute("SELECT 1 FROM rows WHERE corrected LIMIT 1"):
        return [None] * len(flows)
    digests = store.rows.digests(flows)
    query = (
        "SELECT digest, label FROM rows WHERE corrected AND withdrawal = '' "
        f"AND digest IN ({', '.join('?' * len(digests))})"
    )
    if not (given := dict(store.database.execute(query, *digests))):
        return [None] * len(digests)
    labels = store.rows.names.labels(classes.names)
    benign = {labels[index]: classes.names[index] for index in classes.benign}
    return [benign.get(given[digest]) if digest in given else None for digest in digests]
