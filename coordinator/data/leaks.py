"""Find the columns that alone tell attacks from benign flows, as no real measurement does."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from coordinator.data.dataset import Dataset

_ROWS_OF_A_SIDE = 2000
_LEAST_ROWS = 20
_TELLING = 0.99  # of both sides' rows, called rightly


def telling_columns(dataset: Dataset) -> list[str]:
    flows, classes, schema = dataset.flows, dataset.classes, dataset.schema
    is_benign = np.isin(flows.labels, [classes.names[index] for index in classes.benign])
    random = np.random.default_rng(0)
    sides = [random.permutation(np.flatnonzero(side)) for side in (is_benign, ~is_benign)]
    if schema.shape or (size := min(_ROWS_OF_A_SIDE, *map(len, sides))) < _LEAST_ROWS:
        return []
    rows = np.concatenate([side[:size] for side in sides])
    columns = zip(
        [*schema.numeric, *schema.categorical],
        [*flows.numbers[rows].T, *flows.words[rows].T],
        strict=True,
    )
    answers, telling = is_benign[rows], []
    for name, values in columns:
        ranks = np.unique(values, return_inverse=True)[1][:, None]
        tree = DecisionTreeClassifier(max_leaf_nodes=2 * len(classes.names), random_state=0)
        if tree.fit(ranks[::2], answers[::2]).score(ranks[1::2], answers[1::2]) >= _TELLING:
            telling.append(name)
    return telling
