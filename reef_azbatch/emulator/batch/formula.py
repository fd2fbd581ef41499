"""Parses Batch's autoscale formulas, and runs them."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

from reef_azbatch.emulator.batch.formula_values import (
    CONSTANTS,
    FUNCTIONS,
    METHODS,
    OPERATORS,
    FormulaError,
    number,
    plain,
)

SETTABLE = ("TargetDedicatedNodes", "TargetLowPriorityNodes", "NodeDeallocationOption")
METRICS = (
    "ActiveTasks",
    "RunningTasks",
    "PendingTasks",
    "CurrentDedicatedNodes",
    "CurrentLowPriorityNodes",
    "PreemptedNodeCount",
    "TaskSlotsPerNode",
)
Variables = dict[str, Any]  # By name, without the dollar sign.
_Expression = Callable[[Variables], Any]

_NAME = r"\$?[A-Za-z_][A-Za-z0-9_]*"
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TOKEN = re.compile(rf'//[^\n]*|"[^"]*"|{_NAME}|{_NUMBER}|[<>=!]=|&&|\|\||\S')
_MOST_BYTES = 8192
_MOST_STATEMENTS = 100
_SYNTAX = "AutoScalingFormulaSyntaxError"


class Formula:
    """Raises FormulaError, both when it is made and when it is run."""

    def __init__(self, text: str) -> None:
        if len(text.encode(errors="replace")) > _MOST_BYTES:
            raise FormulaError(f"A formula has {_MOST_BYTES} bytes at most", "AutoScalingFormulaTooLong")
        self._tokens: deque[str] = deque(
            token for token in _TOKEN.findall(text) if not token.startswith("//")
        )
        self._known = {*SETTABLE, *METRICS}
        self._statements: list[tuple[str, _Expression]] = []
        try:
            while self._tokens:
                if not self._accept(";"):
                    self._statement()
        except RecursionError:
            raise FormulaError("The formula is nested too deeply", _SYNTAX) from None
        if not 0 < len(self._statements) <= _MOST_STATEMENTS:
            raise FormulaError(f"A formula has 1 to {_MOST_STATEMENTS} statements", _SYNTAX)

    def run(self, given: Variables) -> Variables:
        """The settable variables and the formula's own, as it leaves them."""
        variables = dict(given)
        for name, expression in self._statements:
            try:
                variables[name] = plain(expression(variables))
            except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
                raise FormulaError(f"${name} cannot be worked out: {error}") from None
        return {name: value for name, value in variables.items() if name not in METRICS}

    def _statement(self) -> None:
        token = self._take()
        name = token.removeprefix("$")
        if not re.fullmatch(_NAME, token) or name in METRICS or name in CONSTANTS:
            raise FormulaError(f"{token} cannot be assigned to", _SYNTAX)
        self._take("=")
        self._statements.append((name, self._conditional()))
        self._known.add(name)
        if self._tokens:
            self._take(";")

    def _conditional(self) -> _Expression:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        chosen, _, otherwise = self._conditional(), self._take(":"), self._conditional()
        return lambda variables: (chosen if number(condition(variables)) else otherwise)(variables)

    def _binary(self, level: int) -> _Expression:
        if level == len(OPERATORS):
            return self._unary()
        left = self._binary(level + 1)
        while self._tokens and self._tokens[0] in OPERATORS[level]:
            left = _applied(OPERATORS[level][self._take()], [left, self._binary(level + 1)])
        return left

    def _unary(self) -> _Expression:
        if self._accept("-"):
            return _applied(lambda value: -value, [self._unary()])
        if self._accept("!"):
            return _applied(lambda value: float(not number(value)), [self._unary()])
        return self._term()

    def _term(self) -> _Expression:
        token = self._take()
        name = token.removeprefix("$")
        if token == "(":
            inner = self._conditional()
            self._take(")")
            return inner
        if re.fullmatch(_NUMBER, token):
            return lambda _: float(token)
        if len(token) > 1 and token.startswith('"'):
            return lambda _: token[1:-1]
        if token in CONSTANTS:
            return lambda _: CONSTANTS[token]
        if token in FUNCTIONS and self._accept("("):
            return _applied(FUNCTIONS[token], self._arguments())
        if name not in self._known:
            raise FormulaError(f"{token} is misplaced, undefined, or not supported by the emulator", _SYNTAX)
        if not self._accept("."):
            return lambda variables: variables[name]
        method = self._take()
        if name not in METRICS or method not in METHODS:
            raise FormulaError(f"{token}.{method} is undefined, or not supported by the emulator", _SYNTAX)
        self._take("(")
        arguments = self._arguments()
        return lambda variables: METHODS[method](
            variables[name], *(plain(each(variables)) for each in arguments)
        )

    def _arguments(self) -> list[_Expression]:
        arguments: list[_Expression] = []
        while not self._accept(")"):
            if arguments:
                self._take(",")
            arguments.append(self._conditional())
        return arguments

    def _accept(self, token: str) -> bool:
        return bool(self._tokens and self._tokens[0] == token and self._tokens.popleft())

    def _take(self, expected: str | None = None) -> str:
        if not self._tokens or expected not in (None, self._tokens[0]):
            place = f"before {self._tokens[0]}" if self._tokens else "at the end"
            raise FormulaError(f"{expected or 'A term'} is missing {place}", _SYNTAX)
        return self._tokens.popleft()


def _applied(function: Callable[..., Any], arguments: list[_Expression]) -> _Expression:
    return lambda variables: function(*(plain(argument(variables)) for argument in arguments))
