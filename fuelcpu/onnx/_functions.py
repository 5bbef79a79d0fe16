"""Finds the functions by which ONNX defines some ops in terms of others. This imports all of the `onnx` package."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from fuelcpu.onnx._errors import Unsupported
from fuelcpu.onnx._files import protobuf_classes
from fuelcpu.onnx._model import Node
from fuelcpu.onnx._types import code_of


def definition_of(proto: Any, attributes: Mapping[str, Any], inputs: Sequence[int | None]) -> bytes:
    """Serialises a NodeProto, with the attributes and absent inputs that any enclosing function call has resolved."""
    names = ["" if value is None else name for name, value in zip(proto.input, inputs, strict=False)]
    made = protobuf_classes().NodeProto(op_type=proto.op_type, domain=proto.domain, input=names, output=proto.output)
    for name, attribute in attributes.items():
        made.attribute.append(attribute)
        made.attribute[-1].name = name
    return made.SerializeToString()  # type: ignore[no-any-return]


def _schema(node: Node) -> Any:
    defs = import_module("onnx.defs")
    domain, _, name = node.op.rpartition(":")
    try:
        return defs.get_schema(name, min(node.opset, 1 << 20), domain)
    except defs.SchemaError:
        return None


def has_function(node: Node) -> bool:
    schema = _schema(node)
    is_defined = schema and (schema.has_function or schema.has_context_dependent_function)
    return bool(is_defined) and node.attributes.keys() <= schema.attributes.keys()


def function_for(node: Node, kinds: Sequence[Any]) -> Any:
    """Returns the FunctionProto that defines a node's op.

    `kinds` has each input's dtype and shape, or None for an absent input. A size that varies is None too.
    """
    helper, schema = import_module("onnx.helper"), _schema(node)

    def nearest(versions: list[int]) -> int:
        return max((x for x in versions if x <= node.opset), default=min(versions))

    body = b""
    if schema and schema.has_context_dependent_function:
        types = [
            helper.make_tensor_type_proto(code_of(x[0]), x[1]) if x else protobuf_classes().TypeProto() for x in kinds
        ]
        version, texts = (
            nearest(schema.context_dependent_function_opset_versions),
            (x.SerializeToString() for x in types),
        )
        body = schema.get_context_dependent_function_with_opset_version(version, node.definition, [*texts])
    elif schema and schema.has_function:
        body = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    if not body:
        raise Unsupported("fuelcpu lacks this form of the op")
    function = protobuf_classes().FunctionProto.FromString(body)
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.name)
    return function
