"""Schemas, which fix the keys of model files independently of the names in the code.

*Plain* data consists of None, booleans, numbers, strings, arrays, lists, and dicts with string
keys. Deserialization follows the schema's annotations, never the data, so it checks every type.
"""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import (
    Any,
    ClassVar,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
from numpy.typing import NDArray


class ModelFileError(ValueError):
    """A model file cannot be loaded, for a reason other than corruption."""


@dataclass_transform(frozen_default=True)
class Schema:
    """A record in a model file. Its fields are the stored keys, in order, and must not change.

    A subclass may name the `runtime_class` that it stores. Each field then corresponds to the
    attribute of the same name, or of the name in ``Annotated[type, "attribute"]``.
    """

    runtime_class: ClassVar[Any]
    field_types: ClassVar[dict[str, Any]]
    attribute_names: ClassVar[dict[str, str]]

    def __init_subclass__(cls, runtime_class: Any = None) -> None:
        fields = dataclass(frozen=True)(cls).__annotations__
        cls.runtime_class = runtime_class or cls
        cls.field_types = {key: hint for key, hint in get_type_hints(cls).items() if key in fields}
        cls.attribute_names = {k: getattr(v, "__metadata__", [k])[0] for k, v in fields.items()}

    def validate(self) -> None:
        """Raise ValueError for values that no fit produces. Nested records are already valid."""

    @classmethod
    def from_values(cls, *values: Any) -> Self:
        """Build a record for `serialize_record`, with runtime objects as nested records."""
        return cls(*values)

    def to_runtime(self) -> Any:
        """Build the instance of `runtime_class`, including those of nested records."""

        def convert_field(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(convert_field, value))
            return value.to_runtime() if isinstance(value, Schema) else value

        names = self.attribute_names.items()
        return self.runtime_class(
            **{name: convert_field(getattr(self, key)) for key, name in names}
        )


def serialize_record(schema: Any, value: Any) -> Any:
    """Convert `value` to plain data. `schema` is a `Schema`, or an annotation that contains one."""
    schema = _find_schema(schema)
    if schema and isinstance(value, schema.runtime_class):
        types, names = schema.field_types, schema.attribute_names
        return {key: serialize_record(types[key], getattr(value, names[key])) for key in types}
    if isinstance(value, dict):
        return {key: serialize_record(schema, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize_record(schema, item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def deserialize_record(schema: Any, data: Any, name: str) -> Any:
    """Build and validate a value of the type `schema`. Error messages refer to it as `name`."""
    origin, arguments = get_origin(schema) or schema, get_args(schema)
    if origin in (Union, UnionType):
        is_composite = isinstance(data, dict | list | np.ndarray)
        choices = [cls for cls in arguments if (cls is NoneType) == (data is None)] or arguments
        schema = max(choices, key=lambda cls: (cls in (bool, int, float, str)) != is_composite)
        return deserialize_record(schema, data, name)
    origin = np.ndarray if origin is NDArray else origin
    expected = dict if _is_schema(origin) else list if origin is tuple else origin
    if type(data) is not expected and (expected, type(data)) != (float, int):
        raise ValueError(f"{name} has the type {type(data).__name__}; expected {expected.__name__}")
    if origin is np.ndarray:
        dtype = get_args(arguments[1])[0] if len(arguments) > 1 else arguments[0]
        if dtype is not Any and not np.issubdtype(data.dtype, dtype):
            raise ValueError(f"{name} has the dtype {data.dtype}; expected {dtype.__name__}")
        return data
    if _is_schema(origin):
        hints = schema.field_types
        if set(data) != set(hints):
            raise ValueError(f"{name} has the keys {sorted(data)}; expected {sorted(hints)}")
        record = schema(**{k: deserialize_record(hints[k], data[k], f"{name}.{k}") for k in hints})
        record.validate()
        return record
    if origin is dict:
        return {k: deserialize_record(arguments[1], v, f"{name}.{k}") for k, v in data.items()}
    if origin in (list, tuple):
        hints = arguments[:1] * len(data) if origin is list or ... in arguments else arguments
        message = f"has {len(data)} items; expected {len(hints)}"
        check_condition(len(hints) == len(data), name, message)
        return origin(deserialize_record(h, v, name) for h, v in zip(hints, data, strict=True))
    return data if data is None else schema(data)


def _is_schema(annotation: Any) -> bool:
    return type(annotation) is type and issubclass(annotation, Schema)


def _find_schema(annotation: Any) -> Any:
    """Return the `Schema` in an annotation such as ``tuple[SomeSchema | None, ...]``, or None."""
    nested_schemas = filter(None, map(_find_schema, get_args(annotation)))
    return annotation if _is_schema(annotation) else next(nested_schemas, None)


def check_condition(condition: Any, name: str, message: str = "is not valid") -> None:
    """Raise ValueError about the stored value `name` unless `condition` is true everywhere."""
    if not np.all(condition):
        raise ValueError(f"{name} {message}")


def check_array_bounds(
    array: NDArray[Any], name: str, shape: tuple[int, ...], low: float = -1e30, high: float = 1e30
) -> None:
    """Raise ValueError unless `array` has `shape` and all its values are in ``[low, high]``."""
    check_condition(array.shape == shape, name, f"has the shape {array.shape}; expected {shape}")
    if array.size and not low <= float(array.min()) <= float(array.max()) <= high:
        raise ValueError(f"{name} spans [{array.min()}, {array.max()}]; expected [{low}, {high}]")
