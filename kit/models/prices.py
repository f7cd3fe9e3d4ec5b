"""Prices, in dollars per million input and output tokens."""

import math
from numbers import Real

from kit.errors import KitError

Price = tuple[float, float]

FREE: Price = (0.0, 0.0)

_stated: dict[str, Price] = {}


def set_price(model: str, per_million_input: float, per_million_output: float) -> None:
    """State the price of the model that reports call `model`. It wins over the list that DSPy ships."""
    _stated[model] = checked_price((per_million_input, per_million_output))


def stated_price(model: str) -> Price | None:
    return _stated.get(model)


def checked_price(price: object) -> Price:
    match price:
        case 0:
            return FREE
        case (Real() as inputs, Real() as outputs) if 0 <= float(inputs) < math.inf and 0 <= float(outputs) < math.inf:
            return float(inputs), float(outputs)
    raise KitError(f"A price is dollars per million input and output tokens, like (0.15, 0.60), not {price!r}.")


def cost(price: Price | None, input_tokens: int | None, output_tokens: int | None) -> float | None:
    if price == FREE:
        return 0.0
    if price is None or input_tokens is None or output_tokens is None:
        return None
    return (input_tokens * price[0] + output_tokens * price[1]) / 1e6


def input_share(dollars: float | None, price: Price | None, output_tokens: int | None) -> float | None:
    """What is left after the output, so that a provider's discount on cached input is kept."""
    output = cost(price, 0, output_tokens)
    return None if dollars is None or output is None else max(0.0, dollars - output)
