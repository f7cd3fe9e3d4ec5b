"""Prices, in dollars per million input and output tokens, and optionally per million cached input tokens."""

import math
from numbers import Real
from typing import Any

from kit.errors import KitError

Price = tuple[float, ...]

FREE: Price = (0.0, 0.0)

_stated: dict[str, Price] = {}


def set_price(model: str, per_million_input: float, per_million_output: float, *per_million_cached: float) -> None:
    """State the price of the model that reports call `model`. It wins over the list that DSPy ships."""
    _stated[model] = checked_price((per_million_input, per_million_output, *per_million_cached))


def stated_price(model: str) -> Price | None:
    return _stated.get(model)


def checked_price(price: Any) -> Price:
    match price:
        case 0:
            return FREE
        case [*rates] if len(rates) in (2, 3) and all(isinstance(r, Real) and 0 <= float(r) < math.inf for r in rates):
            return tuple(map(float, rates)) if any(rates) else FREE
    raise KitError(f"A price is dollars per million input and output tokens, like (0.15, 0.60), not {price!r}.")


def cost(
    price: Price | None, input_tokens: int | None, output_tokens: int | None, cached: int | None = 0
) -> float | None:
    if price == FREE:
        return 0.0
    if price is None or input_tokens is None or output_tokens is None:
        return None
    discount = min(cached or 0, input_tokens) * (price[0] - price[2]) if len(price) > 2 else 0
    return (input_tokens * price[0] + output_tokens * price[1] - discount) / 1e6


def input_share(dollars: float | None, price: Price | None, output_tokens: int | None) -> float | None:
    """What is left after the output, so that a provider's discount on cached input is kept."""
    output = cost(price, 0, output_tokens)
    return None if dollars is None or output is None else max(0.0, dollars - output)
