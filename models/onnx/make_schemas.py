"""Prints schemas.inc: the signature of each version of each ONNX operator, from the `onnx` package.

A row is [name, first opset, inputs, outputs, attributes, types]. A parameter is [name, type], and
its name ends in "?" if it is optional and in "*" if there may be many. An attribute is [kind],
[kind, default] or, if it is required, [kind, null]. Each type has a bit for each of ELEMENT_TYPES
that it allows.
"""

import json
from typing import Any

from onnx import defs, helper

# In the order of DType.
ELEMENT_TYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float double"
)
ENDINGS = {"Single": "", "Optional": "?", "Variadic": "*"}


def attribute(declared: Any) -> list[Any]:
    kind = declared.type.name.lower()
    if declared.required:
        return [kind, None]
    if not declared.default_value.type:
        return [kind]
    return [kind, helper.get_attribute_value(declared.default_value)]


def signature(schema: Any) -> list[Any]:
    sides = (schema.inputs, schema.outputs)
    bits = {f"tensor({name})": 1 << bit for bit, name in enumerate(ELEMENT_TYPES.split())}
    return [
        *([[one.name + ENDINGS[one.option.name], one.type_str] for one in side] for side in sides),
        {name: attribute(declared) for name, declared in schema.attributes.items()},
        {one.type_str: sum(bits.get(t, 0) for t in one.types) for side in sides for one in side},
    ]


def main() -> None:
    schemas = [schema for schema in defs.get_all_schemas_with_history() if not schema.domain]
    rows: list[list[Any]] = []
    for schema in sorted(schemas, key=lambda schema: (schema.name, schema.since_version)):
        if not rows or rows[-1][0] != schema.name or rows[-1][2:] != signature(schema):
            rows.append([schema.name, schema.since_version, *signature(schema)])
    options: dict[str, Any] = {"separators": (",", ":"), "sort_keys": True, "default": bytes.decode}
    lines = ",\n".join(json.dumps(row, **options) for row in rows)
    print("// Written by make_schemas.py.")
    print(f'R"json({{"opset":{defs.onnx_opset_version()},"rows":[\n{lines}\n]}})json"')


if __name__ == "__main__":
    main()
