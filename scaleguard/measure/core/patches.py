"""Keeps track of what has been wrapped or hooked for the length of a run, and puts it back."""

from collections.abc import Callable
from typing import Any

from .wrapping import Function, Undo, home_of, replace, wrap

When = Callable[[], bool]


class Patches:
    def __init__(self, when: When, missing: Callable[[str, tuple[str, ...]], None]) -> None:
        """Wrappers act only while `when()` is true.

        `missing` is called with what could not be wrapped, and the phases that are then not measured.
        """
        self.when, self._missing = when, missing
        self._undo: list[Undo] = []
        self._wrapped: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, name: str, around: Function, when: When | None = None) -> bool:
        """Like `wrapping.wrap`. A method that is wrapped already keeps its first wrapper."""
        key = id(home_of(owner, name)), name
        if key not in self._wrapped and wrap(owner, name, around, when or self.when, self.on_undo):
            self._wrapped.add(key)
        return key in self._wrapped

    def require(
        self, owner: Any, name: str, around: Function, *phases: str, when: When | None = None
    ) -> bool:
        """Like `wrap`, but a failure is reported, and `phases` then count as not measured."""
        if not (done := self.wrap(owner, name, around, when)):
            self._missing(f"{owner.__name__}.{name}" if owner else name, phases)
        return done

    def replace(self, owner: Any, name: str, make: Callable[[Function], Function], *phases: str) -> bool:
        """Like `require`, with `wrapping.replace`."""
        if not (done := replace(owner, name, make, self.on_undo)):
            self._missing(f"{owner.__name__}.{name}" if owner else name, phases)
        return done

    def on_undo(self, action: Undo) -> None:
        """`action` may be run twice, if an interrupt lands in it."""
        self._undo.append(action)

    def undo(self) -> None:
        """Put everything back. An exception, such as a Ctrl-C, is raised only after all that is done."""
        failure, retried = None, None
        while self._undo:
            try:
                while self._undo:
                    self._undo[-1]()
                    self._undo.pop()
            except BaseException as error:
                if retried == len(self._undo):
                    self._undo.pop()
                failure, retried = failure or error, len(self._undo)
        self._wrapped.clear()
        if failure:
            raise failure
