"""What stands in a checkpoint for a value that could not be stored."""

from typing import Any, NoReturn

from safepoint.core.errors import StateMismatch


class Unstored:
    """Takes the place of a value that was refused after its node had run. Any use of it raises, with the reason."""

    __slots__ = ("why",)

    def __init__(self, why: str) -> None:
        self.why = why

    def __repr__(self) -> str:
        return f"<not stored: {self.why}>"

    def _refuse(self, *_: object) -> NoReturn:
        raise StateMismatch(f"This value was not stored: {self.why}. Replace it, with new input or `update_state`.")

    __bool__ = __iter__ = __len__ = __getitem__ = __call__ = __str__ = __enter__ = _refuse

    def __getattr__(self, name: str) -> Any:
        # An `AttributeError`, as libraries look for optional attributes on each value of a state.
        raise AttributeError(f"This value has no {name!r}, as it was not stored: {self.why}.")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Unstored, (self.why,)
