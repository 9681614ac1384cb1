"""`tf.train.Example` without TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from resnet.records.framing import BadRecord

BYTES, FLOATS, INTEGERS = "bytes_list", "float_list", "int64_list"
Features = dict[str, Any]  # It maps each key to a message like tf.train.Feature.


def _example_class() -> Any:
    """Protobuf stores a map as a list. Declaring the features as that list fixes the order of their keys."""
    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("value", many, field.TYPE_BYTES)],
        "Floats": [("value", many, field.TYPE_FLOAT)],
        "Integers": [("value", many, field.TYPE_INT64)],
        "Feature": [(BYTES, one, "Bytes"), (FLOATS, one, "Floats"), (INTEGERS, one, "Integers")],
        "Entry": [("key", one, field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        declared = file.message_type.add(name=name)
        for number, (key, label, kind) in enumerate(fields, 1):
            typed = {"type": field.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            declared.field.add(name=key, number=number, label=label, **typed)
        if name == "Feature":
            declared.oneof_decl.add(name="kind")
            for member in declared.field:
                member.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


def parse(payload: bytes) -> Features:
    try:
        return {entry.key: entry.value for entry in _Example.FromString(payload).features.feature}
    except message.DecodeError:
        raise BadRecord("not a tf.train.Example") from None


def serialize(features: Mapping[str, tuple[str, Sequence[Any]]]) -> bytes:
    """Encode {key: (kind, values)}."""
    example = _Example()
    for key, (kind, items) in features.items():
        holder = getattr(example.features.feature.add(key=key).value, kind)
        holder.SetInParent()
        holder.value.extend(items)
    return bytes(example.SerializeToString())


def kind_of(features: Features, key: str) -> str | None:
    return features[key].WhichOneof("kind") if key in features else None


def values(features: Features, key: str | None, kind: str) -> Sequence[Any]:
    """A feature's values: none if it is missing or of another kind."""
    return getattr(features[key], kind).value if key in features else ()


def numbers(features: Features, key: str | None) -> Sequence[Any]:
    """A feature's integers or floats."""
    return values(features, key, INTEGERS) or values(features, key, FLOATS)


def first(features: Features, keys: Sequence[str], kind: str) -> Any:
    """The first value under any of `keys`, or None."""
    for key in keys:
        if found := values(features, key, kind):
            return found[0]
    return None
