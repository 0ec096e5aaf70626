"""Finds and rebuilds the data classes that `types=` does not list, and runs none of their code.

Whoever can write to the log chooses the stored names. So a name finds only a class that is loaded already and is made
to hold data. Its instance is allocated and filled in, with no constructor, validator, hook or factory of its own.
"""

import contextlib
import copy
import dataclasses
import enum
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from safepoint.core.errors import StateMismatch
from safepoint.integrations.langgraph.converter import FACTORIES, SUBCLASSED, Converter, name_of

# For each field, what makes its default. None if it has none, or only the class's own code could make it.
_Defaults = dict[str, Callable[[], Any] | None]

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Of `type.__flags__`.


def converter_for(cls: Any) -> Converter | None:
    """Return the converter of a data class, or None for any other class."""
    if any("__del__" in vars(base) for base in cls.__mro__):  # It would run on whatever was stored.
        return None
    if issubclass(cls, enum.Enum):
        return _enum_converter(cls)
    native = next(base for base in cls.__mro__ if base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE)
    if native is tuple and hasattr(cls, "_asdict"):
        return _named_tuple_converter(cls)
    if native in SUBCLASSED:
        return None if cls is native or hasattr(cls, "__required_keys__") else _subclass_converter(cls, native)
    if native is not object:
        return None
    if issubclass(cls, BaseModel):
        return _model_converter(cls)
    if (v1 := sys.modules.get("pydantic.v1")) and v1.BaseModel in cls.__mro__:
        return _v1_model_converter(cls)
    return _dataclass_converter(cls) if dataclasses.is_dataclass(cls) else None


def find(name: str) -> Converter | None:
    """Return the converter of the loaded data class that has this name. Of several, that is the last defined."""
    loaded = [(name_of(cls), cls) for cls in _loaded_classes()]
    for wanted in (name, name.partition("[")[0]):  # `Page[Order]` exists only once some code has named it.
        for cls in reversed([cls for known, cls in loaded if known == wanted]):
            if converter := converter_for(cls):
                return converter
    # A script's classes are in `__main__`, and in another module for a process that imports the script.
    moved = [
        converter
        for known, cls in loaded
        if (name == f"__main__.{cls.__qualname__}" and _is_the_applications(cls))
        or (known == f"__main__.{cls.__qualname__}" and name.endswith(f".{cls.__qualname__}"))
        if (converter := converter_for(cls))
    ]
    return moved[-1] if len({each.name for each in moved}) == 1 else None


def set_attributes(made: Any, attributes: dict[str, Any]) -> None:
    for key, value in attributes.items():
        if isinstance(made, BaseModel):
            if key in made.__private_attributes__ and made.__pydantic_private__ is not None:
                made.__pydantic_private__[key] = value
        elif not key.startswith("__"):
            vars(made)[key] = value


def _loaded_classes() -> Iterator[type]:
    seen, found = {id(object)}, [object]
    for cls in found:
        for subclass in type.__subclasses__(cls):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
                if isinstance(vars(subclass).get("__module__"), str):
                    yield subclass


def _is_the_applications(cls: type) -> bool:
    """Whether the class is no library's. A library's class of the same name is another class."""
    module = sys.modules.get(cls.__module__)
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return module is not None and not is_standard and "-packages" not in str(vars(module).get("__file__"))


def _default(value: Any, factory: Any) -> Callable[[], Any] | None:
    if value is not PydanticUndefined and value is not dataclasses.MISSING:
        return lambda: copy.deepcopy(value)
    return factory if any(factory is each for each in FACTORIES.values()) else None


def _filled(cls: type, defaults: _Defaults, stored: dict[str, Any]) -> dict[str, Any]:
    """Return every field of the class, with defaults for those that it has gained."""
    fields = {}
    for key, make in defaults.items():
        if key in stored:
            fields[key] = stored[key]
        elif make:
            fields[key] = make()
        else:
            raise StateMismatch(
                f"A stored {name_of(cls)} lacks the field {key!r}. Give the field a default. "
                f"If that is a function's result, list the class: `SafepointSaver(sp, types=[{cls.__name__}])`."
            )
    return fields


def _allocate(cls: Any, **slots: Any) -> Any:
    made = object.__new__(cls)
    for key, value in slots.items():
        object.__setattr__(made, key, value)
    return made


def _model_converter(cls: type[BaseModel]) -> Converter:
    fields = {key: _default(each.default, each.default_factory) for key, each in cls.model_fields.items()}
    private = {key: _default(each.default, each.default_factory) for key, each in cls.__private_attributes__.items()}
    excluded = {key for key, each in cls.model_fields.items() if each.exclude and fields[key]}
    # Pydantic puts a hook of its own, or a wrapper of the class's, on each class that has private attributes.
    hook = getattr(cls.model_post_init, "__wrapped__", cls.model_post_init)
    has_hook = not hook.__module__.startswith("pydantic.") or bool(cls.__pydantic_decorators__.model_validators)

    def dump(model: BaseModel) -> dict[str, Any]:
        own = {key: value for key, value in vars(model).items() if key in fields and key not in excluded}
        return own | (model.__pydantic_extra__ or {})

    def load(stored: dict[str, Any]) -> Any:
        extra = {key: value for key, value in stored.items() if key not in fields}
        made = _allocate(
            cls, __dict__=_filled(cls, fields, stored), __pydantic_fields_set__=stored.keys() & fields.keys()
        )
        if not cls.__pydantic_root_model__:
            object.__setattr__(made, "__pydantic_extra__", extra if cls.model_config.get("extra") == "allow" else None)
            defaults = {key: make() for key, make in private.items() if make}
            object.__setattr__(made, "__pydantic_private__", defaults if private else None)
        return made

    def attributes(model: BaseModel) -> dict[str, Any]:
        has_factory = {key for key, each in cls.__private_attributes__.items() if each.default_factory}
        return {
            key: value
            for key, value in (model.__pydantic_private__ or {}).items()
            if has_hook or (key in has_factory and not private[key])
        }

    return Converter(name_of(cls), dump, load, attributes if private else None)


def _v1_model_converter(cls: Any) -> Converter:
    fields: _Defaults = {
        key: _default(
            PydanticUndefined if each.required or each.default_factory else each.default, each.default_factory
        )
        for key, each in cls.__fields__.items()
    }
    return Converter(
        name_of(cls),
        lambda model: dict(vars(model)),
        lambda stored: _allocate(cls, __dict__=stored | _filled(cls, fields, stored), __fields_set__=set(stored)),
    )


def _dataclass_converter(cls: Any) -> Converter:
    fields = {each.name: _default(each.default, each.default_factory) for each in dataclasses.fields(cls)}

    def load(stored: dict[str, Any]) -> Any:
        made = object.__new__(cls)
        for key, value in _filled(cls, fields, stored).items():
            object.__setattr__(made, key, value)
        return made

    def attributes(value: Any) -> dict[str, Any]:
        return {key: each for key, each in _attributes_of(value).items() if key not in fields}

    return Converter(name_of(cls), lambda value: {key: getattr(value, key, None) for key in fields}, load, attributes)


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return an instance's own attributes, but for those that its class can give, as with `cached_property`."""
    own: dict[str, Any] = getattr(value, "__dict__", {})
    return {
        key: each
        for key, each in own.items()
        if not key.startswith("__") and not hasattr(getattr(type(value), key, None), "__get__")
    }


def _enum_converter(cls: Any) -> Converter:
    def load(value: Any) -> Any:
        for member in cls.__members__.values():
            if member._value_ == value:
                return member
        if next(base for base in cls.__mro__ if "_missing_" in vars(base)) is enum.Flag:
            with contextlib.suppress(ValueError):
                return cls(value)  # Several flags, which the standard library combines.
        raise StateMismatch(f"A stored {name_of(cls)} is no longer one of its members. Keep its old members.")

    return Converter(name_of(cls), lambda member: member._value_, load)


def _named_tuple_converter(cls: Any) -> Converter:
    fields = {key: _default(cls._field_defaults.get(key, dataclasses.MISSING), None) for key in cls._fields}
    return Converter(
        name_of(cls),
        lambda value: dict(zip(fields, value, strict=True)),
        lambda stored: tuple.__new__(cls, _filled(cls, fields, stored).values()),
    )


def _subclass_converter(cls: Any, plain: Any) -> Converter:
    def load(content: Any) -> Any:
        made = plain.__new__(cls, content)
        if plain in (list, dict, set):
            plain.__init__(made, content)
        return made

    return Converter(name_of(cls), str.__str__ if plain is str else plain, load, _attributes_of)
