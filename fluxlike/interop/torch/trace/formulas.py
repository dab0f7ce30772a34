"""PyTorch's symbolic sizes as formulas, and the conditions under which a graph holds."""

from typing import Any

from fluxlike.interop.aten.sizes import Formula

_FUNCTIONS = {
    "+": "Add",
    "*": "Mul",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "/": "IntTrueDiv FloatTrueDiv",
    "**": "Pow FloatPow PowByNatural",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "max": "Max",
    "min": "Min",
    "abs": "Abs",
    "float": "ToFloat",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt",
    "round": "RoundToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "log2": "OpaqueUnaryFn_log2",
}
_BY_CLASS = {name: function for function, names in _FUNCTIONS.items() for name in names.split()}
_HUGE = 2**31 - 1  # PyTorch compares sizes with the limits of its own index types


class Sizes:
    """The free sizes of an exported graph. Each is named after the first axis that has it."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self._environment = next(iter(inputs.values())).fake_mode.shape_env
        self._names: dict[Any, str] = {}
        for name, tensor in inputs.items():
            for axis, size in enumerate(tensor.shape):
                if not isinstance(size, int) and size.node.expr.is_Symbol:
                    self._names.setdefault(size.node.expr, f"{name}.shape[{axis}]")
        self.names = list(self._names.values())
        self.shapes = [[self.formula(size) for size in x.shape] for x in inputs.values()]

    def formula(self, size: Any) -> Formula:
        """A number, or a `SymInt` or its like. What has no formula is a `KeyError`."""
        return size if isinstance(size, int | float) else self._converted(size.node.expr)

    def _converted(self, expression: Any) -> Formula:
        if expression.is_Symbol:
            return self._names[expression]
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Atom:
            return bool(expression)
        return [_BY_CLASS[type(expression).__name__], *map(self._converted, expression.args)]

    def conditions(self) -> list[Formula]:
        """What PyTorch assumed. That is always that no size is 0 or 1."""
        found = [[">=", name, 2] for name in self.names]
        asserted = self._environment.deferred_runtime_asserts.get(None, [])
        for guard in (*self._environment.guards, *asserted):
            condition = self._converted(self._environment.replace(guard.expr))
            if condition is not True and condition not in found and not _is_a_limit(condition):
                found.append(condition)
        return found


def _is_a_limit(condition: Formula) -> bool:
    function, *terms = condition
    return function in ("<", "<=", "!=") and isinstance(terms[1], int) and terms[1] >= _HUGE
