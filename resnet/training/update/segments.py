"""Cut a traced computation into segments that run in turn, so that early results can travel while the rest is computed.

XLA returns nothing of a function until all of it is done. The cuts follow the graph alone, so they fit any network.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from resnet.comm.buckets import Shapes, Tensors, flatten, unflatten, unflatten_at_once

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")


@dataclass(frozen=True)
class _Segment:
    ops: list[tf.Operation]
    result: tf.Tensor
    feeds: list[str]  # These are arguments of the whole function, and residuals of earlier segments.
    residuals: Tensors = field(default_factory=dict)  # Later segments need these tensors of this one.


class _Program(NamedTuple):
    run: Callable[..., Any]
    feeds: list[str]
    taken: list[int]  # It reads the bundles of small residuals that these segments make.


class Segments:
    """Yields the results of `function(weights, batch)`. Each comes from its own call of a function made by `compile`.

    All graphs that call it with the same shapes share those functions.
    """

    def __init__(self, function: Callable[[Any, Any], Sequence[tf.Tensor]], compile: Compile, for_xla: bool) -> None:
        self._function, self._compile, self._for_xla = tf.function(function, autograph=False), compile, for_xla
        self._whole = compile(function)
        self._programs: dict[Any, list[_Program]] = {}

    def __call__(self, weights: Any, batch: Any) -> Iterator[tf.Tensor]:
        traced = self._function.get_concrete_function(weights, batch)
        fixed, data = _tensors_in(weights), _tensors_in(batch)
        if traced not in self._programs:
            self._programs[traced] = self._make(traced, traced.inputs[len(fixed) : len(fixed) + len(data)])
        if not (programs := self._programs[traced]):
            yield from self._whole(weights, batch)
        arguments = zip(traced.inputs, [*fixed, *data, *traced.captured_inputs], strict=True)
        values = {tensor.name: value for tensor, value in arguments}
        bundles: list[tf.Tensor | None] = []
        for run, feeds, taken in programs:
            result, kept, bundle = run({k: values[k] for k in feeds if k in values}, [bundles[each] for each in taken])
            values |= kept
            bundles.append(bundle)
            yield result

    def _make(self, traced: Any, batch: Iterable[tf.Tensor]) -> list[_Program]:
        segments, library = _cut(traced, batch), traced.graph.as_graph_def().library
        if any(tensor.dtype == tf.variant for segment in segments for tensor in segment.residuals.values()):
            return []  # XLA cannot return the state of a loop, such as tf.map_fn's.
        # The host pays for each tensor that it passes, so batch norm's many small ones go as one.
        small = [{k: tuple(each.shape) for k, each in one.residuals.items() if _is_small(each)} for one in segments]
        programs = []
        for number, segment in enumerate(segments):
            taken = [earlier for earlier in range(number) if not small[earlier].keys().isdisjoint(segment.feeds)]
            function = _function_of(segment, library, [small[each] for each in taken], small[number], self._for_xla)
            programs.append(_Program(self._compile(function), segment.feeds, taken))
        return programs


def _tensors_in(structure: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _is_small(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.float32 and tensor.shape.is_fully_defined() and tensor.shape.rank <= 1


def _cut(traced: Any, batch: Iterable[tf.Tensor]) -> list[_Segment]:
    """An op runs in the first segment that needs it. One that does not read the batch is repeated, not kept."""
    graph_ops = traced.graph.get_operations()
    _bypass_identities(graph_ops)
    once = {tensor.op for tensor in batch}
    for op in graph_ops:
        if op.op_def.is_stateful or (op.type not in _SHAPE_OPS and any(tensor.op in once for tensor in op.inputs)):
            once.add(op)
    # XLA would write out a map once for each shape and type in which a later segment reads it.
    once -= {op for op in once if op.type == "Reshape" or (op.type == "Cast" and op.outputs[0].dtype == tf.float32)}

    segments = []
    owners: dict[tf.Operation, _Segment | None] = dict.fromkeys(tensor.op for tensor in traced.inputs)
    for result in traced.outputs:
        needed = _ancestors(result.op, owners)
        ops = [op for op in graph_ops if op in needed]
        feeds = {tensor.name: tensor for op in ops for tensor in op.inputs if tensor.op not in needed}
        for name, tensor in feeds.items():
            if owner := owners[tensor.op]:
                owner.residuals[name] = tensor
        segments.append(_Segment(ops, result, list(feeds)))
        owners |= dict.fromkeys(needed & once, segments[-1])
    return segments


def _bypass_identities(ops: Iterable[tf.Operation]) -> None:
    """A custom gradient leaves an identity op behind, whose input and output would both be kept."""
    for op in ops:
        for index, tensor in enumerate(list(op.inputs)):
            if tensor.op.type in ("Identity", "IdentityN"):
                op._update_input(index, tensor.op.inputs[tensor.value_index])


def _ancestors(last: tf.Operation, done: Container[tf.Operation]) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    pending = [last]
    while pending:
        op = pending.pop()
        if op not in found and op not in done:
            found.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found


def _function_of(
    segment: _Segment, library: Any, taken: Sequence[Shapes], given: Shapes, for_xla: bool
) -> Callable[..., Any]:
    """`taken` and `given` describe the bundles of small residuals that it reads, and the one that it makes."""
    graph_def = tf.compat.v1.GraphDef(node=[op.node_def for op in segment.ops], library=library)
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    names = {op.name for op in segment.ops}
    for node in graph_def.node:  # Control edges from earlier segments can go, since those have ended.
        node.input[:] = [name for name in node.input if not name.startswith("^") or name[1:] in names]
        node.attr.pop("_class", None)

    def run_segment(feeds: Tensors, bundles: Sequence[tf.Tensor]) -> tuple[tf.Tensor, Tensors, tf.Tensor | None]:
        for shapes, bundle in zip(taken, bundles, strict=True):
            feeds = feeds | (unflatten_at_once if for_xla else unflatten)(bundle, shapes)
        used, wanted = {name: feeds[name] for name in segment.feeds}, [segment.result.name, *segment.residuals]
        result, *found = tf.graph_util.import_graph_def(graph_def, used, wanted, "segment")
        kept = dict(zip(segment.residuals, found, strict=True))
        return result, {k: v for k, v in kept.items() if k not in given}, flatten(kept, given) if given else None

    return run_segment
