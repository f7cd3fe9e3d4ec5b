"""A calculator tool for the four operations. It never runs the text as code."""

import ast
import operator
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field

import kit
from kit.runtime.tools import ToolError

# A model that is held to a schema can write nothing else. It may add "= 7", which is ignored: without that way to
# finish, a small model pads the expression with digits.
Expression = Annotated[str, Field(pattern=r"^[0-9(-][0-9+*/(). -]{0,59}(= ?-?[0-9.]{0,12})?$")]
_OPERATIONS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


@kit.tool
def calculate(expression: Expression) -> str:
    """Work out an expression such as (12 + 3) * 4."""
    try:
        value = _value(ast.parse(expression.partition("=")[0], mode="eval").body)
    except SyntaxError:
        raise ToolError(f"{expression} is not an expression. Use numbers, + - * / and brackets.") from None
    except ZeroDivisionError:
        raise ToolError(f"{expression} divides by zero.") from None
    return str(value) if value.denominator == 1 else f"{float(value):.10f}".rstrip("0").rstrip(".")


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            return _OPERATIONS[type(operation)](_value(left), _value(right))
    raise SyntaxError
