"""The classes of a device's rows, by name.

A row's label indexes a list that only grows. A model's indices can change, when its coordinator is
restored from a backup, so no row is filed under one and none is rewritten for a new model.
"""

from edge_sdk.common.readers.tables.table import fold
from edge_sdk.common.storage.database import Database, Records
from protocol.model.manifest import Classes


class ClassNames:
    def __init__(self, database: Database) -> None:
        self._database, self._lists = database, Records(database, "meta", list[str])

    def listed(self, in_service: list[str]) -> list[str]:
        """Until there is a list, as in format 1, labels are the indices of the model in service."""
        return self._lists.get("class names") or in_service

    def labels(self, names: list[str]) -> list[int | None]:
        """For each class of the model in service, the label of its rows if it has one."""
        known = {fold(name): label for label, name in enumerate(self.listed(names))}
        return [known.get(fold(name)) for name in names]

    def register(self, names: list[str]) -> list[int]:
        """The label for each name, which is new if the name is."""
        with self._database.transaction():
            listed = stored = self._lists.get("class names") or []
            if not listed:
                # Labels past the model's are from an earlier one, whose file was lost.
                ((most,),) = self._database.execute("SELECT ifnull(max(label), 0) FROM rows")
                listed = names + [f"unnamed class {n}" for n in range(len(names), most + 1)]
            known = set(map(fold, listed))
            listed = listed + [name for name in names if fold(name) not in known]
            if listed != stored:
                self._lists["class names"] = listed
        labels = {fold(name): label for label, name in enumerate(listed)}
        return [labels[fold(name)] for name in names]


def forgotten_among(names: list[str], classes: Classes) -> list[int]:
    """The places in `names` of the classes that are masked."""
    masked = {fold(classes.names[index]) for index in classes.masked}
    return [place for place, name in enumerate(names) if fold(name) in masked]
