"""The graph with which devices answer: a row's logits are the sum of its leaves' weights."""

import zlib

from protocol.model.manifest import Graphs

_PREDICT = """
<ir_version: 8, opset_import: ["" : 18]>
predict (float[{size}] weights, float[rows, trees] inputs)
    => (float[rows, {classes}] logits, float[rows, trees] features)
<int64[2] layout = {{{leaves}, {classes}}}, int64[1] over_trees = {{1}}>
{{
    table = Reshape(weights, layout)
    leaves = Cast<to = 7>(inputs)
    votes = Gather(table, leaves)
    logits = ReduceSum<keepdims = 0>(votes, over_trees)
    features = Identity(inputs)
}}
"""


def exact_graphs(leaves: int, classes: int) -> Graphs:
    from onnx import parser

    size = leaves * classes
    predict = parser.parse_model(_PREDICT.format(size=size, leaves=leaves, classes=classes))
    return Graphs(zlib.compress(predict.SerializeToString()), zlib.compress(b""), size, 0, 0)
