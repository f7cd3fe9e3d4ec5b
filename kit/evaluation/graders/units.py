"""Converting between units of measure, with Pint."""

import re
import threading
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

_CURRENCIES = {
    "USD": "$ us$ usd dollar dollars",
    "EUR": "€ eur euro euros",
    "GBP": "£ gbp",
    "INR": "₹ rs rs. inr rupee rupees",
    "JPY": "¥ jpy yen 円 cny rmb yuan 元",  # The two share a sign.
    "KRW": "₩ krw",
    "CHF": "chf",
    "CAD": "cad",
    "AUD": "aud",
}
CURRENCIES = {name: code for code, names in _CURRENCIES.items() for name in names.split()}
OTHER_SCRIPTS = {
    name: unit
    for unit, names in {
        "km": "千米 公里 км",
        "m": "米 м",
        "cm": "厘米 см",
        "mm": "毫米 мм",
        "kg": "千克 公斤 кг",
        "g": "克",
        "hour": "小时 時間",
        "minute": "分钟 мин",
        "second": "秒 сек",
    }.items()
    for name in names.split()
}
# After a number these are ordinary words, whatever Pint makes of them.
_NOT_UNITS = {"a", "an", "as", "at", "are", "us", "point", "points", "°", "degree", "degrees", "times", "each"}
_SPELLINGS = [
    (r"(?i)(?:°|deg(?:rees?)?) ?(c|f)(?:elsius|entigrade|ahrenheit)?$", lambda found: f"deg{found[1].upper()}"),
    (r"(?i)^(celsius|fahrenheit)$", lambda found: f"deg{found[1][0].upper()}"),
    (r"^sq\.? ", "square "),
    (r"(?<=[a-z])([23])\b", r"^\1"),
    (r"^hrs$", "hour"),
    (r"^kilos?$", "kg"),
    (r"^K(?=B$|g$|m$)", "k"),
]
_lock = threading.Lock()


def convert(value: Fraction, unit: str, into: str) -> Fraction | None:
    """None if the units measure different things. A missing unit, or a word such as "apples", converts nothing."""
    if not unit or not into or unit == into:
        return value
    converted = _convert(value, unit, into)
    if converted is None and (" per " in unit) != (" per " in into):
        return convert(value, unit.partition(" per ")[0], into.partition(" per ")[0])  # "8 hours per day" is 8 hours.
    return converted


def is_smaller(unit: str, than: str) -> bool:
    """Whether both measure one thing, and the first is the smaller, as minutes are beside hours."""
    ratio = _convert(Fraction(1), unit, than) if unit and than else None
    return ratio is not None and 0 < ratio < 1


def _convert(value: Fraction, unit: str, into: str) -> Fraction | None:
    if "£" in (unit, into) and {unit, into} & {"pound", "pounds"}:
        return value
    with _lock:
        source, target = _unit(unit), _unit(into)
        if source is None or target is None:
            return value
        try:
            return Fraction(_registry().convert(value, source, target))
        except TypeError, ValueError, ArithmeticError:
            return None


@lru_cache(maxsize=1024)
def _unit(written: str) -> Any:
    if written.lower() in _NOT_UNITS:
        return None
    name = CURRENCIES.get(written.lower()) or OTHER_SCRIPTS.get(written, written)
    for pattern, spelling in _SPELLINGS:
        name = re.sub(pattern, spelling, name)  # type: ignore[call-overload]
    for candidate in (name, name.lower()):
        try:
            return _registry().parse_units(candidate)
        except Exception:  # Pint's parser raises errors of many kinds for text that is no unit.
            continue
    return _unit(written.partition(" per ")[0]) if " per " in written else None


@cache
def _registry() -> Any:
    """Built on first need, which takes half a second."""
    import pint

    registry: Any = pint.UnitRegistry(non_int_type=Fraction, on_redefinition="ignore")
    for code in _CURRENCIES:
        registry.define(f"{code} = [{code}]")
    registry.define("cent = USD / 100")
    return registry
