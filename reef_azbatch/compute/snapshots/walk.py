"""Lists the steps for all that a call can reach, in an order in which each can be carried out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from reef_azbatch.compute.snapshots.holders import CachedFunction, Cell, Function, Holder
from reef_azbatch.compute.snapshots.module_state import ModuleVariable
from reef_azbatch.compute.snapshots.variables import Comparison, Step, Variable


class Walk:
    """A holder is made before anything refers to it, and where cycles allow, filled too.

    Args:
        code: The user's imported code that has been met, to which the walk adds.
        earlier: The steps of a snapshot that this one extends. What they set stays as they set it.
    """

    def __init__(self, comparison: Comparison, code: list[Any], earlier: Sequence[Step]) -> None:
        self.steps = list(earlier)
        self.code = code
        self.assigned: set[Variable] = set()
        self.sent_to_modules: list[ModuleVariable] = []
        self._comparison = comparison
        self._settled = {(step.holder, step.name) for step in earlier} if earlier else ()
        self._made: dict[Holder, Sequence[Variable]] = {}
        self._loaded: set[Variable] = set()
        self._caches: list[CachedFunction] = []

    def visit(self, holder: Holder) -> None:
        if holder in self._made:
            return
        for needed in holder.needs:
            self.visit(needed)
        if holder in self._made:  # A base class led back to it.
            return
        variables = self._made[holder] = list(holder.variables())
        self.steps.append(holder.step)
        self.code += holder.imported
        if type(holder) is Function:
            self.code.append(holder.source)
        elif type(holder) is CachedFunction:
            self._caches.append(holder)
        for variable in variables:
            self._assign(variable)

    def assign_in_module(self, variable: ModuleVariable) -> None:
        try:
            self._comparison.update(variable)
        except Exception:
            return  # It has come to hold something that only this machine can have.
        self.visit(variable.place)
        self._assign(variable)
        self.sent_to_modules.append(variable)

    def finish(self) -> None:
        for cached in self._caches:
            self._assign(cached.cache_for(self._values_under(cached)))

    def bytes_in_functions(self) -> int:
        """Of closures and defaults, which no namespace keeps."""
        holders = (holder for holder in self._made if type(holder) in (Cell, Function))
        return sum(variable.size for holder in holders for variable in holder.known.values())

    def _assign(self, variable: Variable) -> None:
        if variable not in self.assigned and (variable.holder, variable.name) not in self._settled:
            self.assigned.add(variable)
            self._comparison.update(variable)
            self._prepare(variable)
            self.steps.append(variable.step)

    def _prepare(self, variable: Variable) -> None:
        for link in variable.links:
            if link.owner not in self._loaded:
                self._prepare(link.owner)
                self._loaded.add(link.owner)
                self.steps.append(Step(None, "", link.value))
        for holder in variable.holders:
            self.visit(holder)
        self.code += variable.imported

    def _values_under(self, start: Holder) -> tuple[int, ...]:
        """Those of modules count in any case: which of them it reads is not kept."""
        holders, found = [start], {variable.step.value.number for variable in self.sent_to_modules}
        for holder in holders:  # Which grows.
            variables = self._made.get(holder, ())
            found.update(variable.step.value.number for variable in variables)
            reached = (*holder.needs, *(inner for variable in variables for inner in variable.holders))
            holders += [inner for inner in dict.fromkeys(reached) if inner not in holders]
        return tuple(sorted(found))
