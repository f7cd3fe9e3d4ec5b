"""Reading numbers out of text whole: with their sign, fraction, power, scale and unit."""

import math
import numbers
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import regex

from kit.evaluation.graders.units import CURRENCIES, OTHER_SCRIPTS, convert, is_smaller
from kit.evaluation.graders.words import normalized

_SCALES = {
    name: scale
    for scale, names in {
        10**2: "hundred 百",
        10**3: "thousand thousands mille tausend тыс тысяч тысячи тысяча 千 천",
        10**4: "万 萬 만",
        10**5: "lakh lakhs लाख",
        10**6: "million millions mn mln mio millionen millón millones milhão milhões milioni млн миллион миллиона "
        "миллионов",
        10**7: "crore crores करोड़",
        10**8: "亿 億 억",
        10**9: "billion billions bn mrd milliard milliards milliarde milliarden miliardi bilhão bilhões млрд миллиард "
        "миллиарда миллиардов",
        10**12: "trillion trillions tn 兆",
        10**15: "quadrillion",
    }.items()
    for name in names.split()
}
_LETTER_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_COUNTS = {"%": Fraction(1, 100), "dozen": Fraction(12)}
_PARTS = {"half": 2, "halves": 2, "quarter": 4, "quarters": 4}
_END = r"(?![\p{Latin}\p{Cyrillic}])"
_SCALE = rf"(?i:{'|'.join(sorted(_SCALES, key=len, reverse=True))}){_END}(?![米克瓦卡分])"  # 千米 is a kilometre.
_CURRENCY = rf"(?:US)?\p{{Sc}}|\b(?:Rs\.?|{'|'.join(sorted(set(CURRENCIES.values())))})"
_SIGN = r"(?<![\p{Lu}\p{Ll}\d)%-])-|(?i:\b(?:minus|negative) )|[负負]|マイナス"
_OTHER_UNIT = rf"(?:{'|'.join(sorted(OTHER_SCRIPTS, key=len, reverse=True))}){_END}"
_UNIT_WORD = r"[\p{Latin}μΩ]{1,20}(?:\^-?\d|[23]\b)?"
_QUANTITY = regex.compile(
    rf"""
    (?P<sign>{_SIGN.replace(" ", "[ ]")})? (?:(?P<currency>{_CURRENCY})[ ]?(?P<sign>-)?|(?<![\p{{Lu}}\p{{Ll}}\d_]))
    (?:
        (?:(?P<whole>\d+)(?:[ ]+|-|[ ]and[ ]))? (?P<top>\d+)[ ]?/[ ]?(?P<bottom>\d+)(?![.,/]?\d)
      | (?P<digits>\d{{1,3}}(?:[ '_]\d{{3}}(?!\d))+(?:[.,]\d+)? | (?:(?<![\w.])\.)?\d+(?:[.,]\d+)*)
        (?: [eE](?P<tens>[+-]?\d{{1,3}})\b
          | [ ]?[x\u00d7*·][ ]?10(?:\^|\*\*)\(?(?P<tens>[+-]?\d{{1,3}})\b\)?
          | (?:\^|\*\*)\(?(?P<power>[+-]?\d{{1,3}})(?!\.?\d)\)?
          | (?P<half>[ ]and[ ]a[ ]half\b) )?
    )
    (?:[ -]?(?P<scale>{_SCALE}))* (?(currency)(?:[ ]?(?P<letter>[kKmMbBT])\b)?|(?P<letter>[kKMBT]\b(?!/))?)
    (?:[ ]?(?:±|\+/-|out[ ]of)[ ]?\d+(?:\.\d+)?)?
    (?:[ -]?(?P<unit>
        %|‰|(?i:per[ ]?cent)\b|\p{{Sc}}(?![ ]?\d)|[円元]|{_OTHER_UNIT}
      | (?:°|(?i:degrees?))(?:[ ]?(?i:celsius|fahrenheit|c|f)\b)?
      | (?!(?:to|or|and|x|plus|minus|times|in(?=[ ]\w))\b)
        (?:(?:square|cubic|sq\.?)[ ])?{_UNIT_WORD}(?:(?:/|[ ]per[ ]){_UNIT_WORD})*
    ))?
    """,
    regex.VERBOSE,
)
# What stands between two numbers that are one time, date, range, choice or unfinished sum.
_JOINED = regex.compile(r"[-:/^~]|[ ]*(?:[-+*/x\u00d7÷~〜到至]|\*\*|\.\.+|to|or|plus|minus|times)[ ]*")
_CHANGED_FROM = regex.compile(r"(?i)\b(?:rose|fell|grew|went|goes|up|down|(?!rang|vari)\w+(?:ed|es)) from $")
_QUALIFIED_BEFORE = regex.compile(
    r"(?i)(?:(?:[<≤≥≠√±^]|(?<![-=>])>|[<>!]=|(?:more|less|fewer|greater) than|\bnot) ?|sqrt ?[({]?|\}\{|[\w)]/)$"
)
_QUALIFIED_AFTER = regex.compile(r"[ ]?(?:π|\\?pi\b|√|\\?sqrt|\^|\}\{|mil\b|(?<=\d)[hx][\dA-F])")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>]*>>|</?[A-Za-z_]+>", " "),
        (r"(?i)(?<=\d ?)([ap])\.?m\b", lambda m: f"{m[1].lower()}m"),
        (r"(?<=\d\D{0,30}) ?\[\d{1,2}\](?=\W*$)", ""),  # A closing citation.
        (r"(?<=(?<![\w)])-)(?:\*\*|\()(?=\d)", ""),
        (r"(?<![\d.])([\d.]+(?: ?°[CF]?| degrees)?) below zero", r"-\1"),
        (r"""\b(\d+)' ?(\d+)(?:"|'')""", r"\1 ft \2 inch"),
        (r"\b(\d+ ?h ?\d+) ?m\b", r"\1 min"),
        (r"\b(\d+h)(?=\d+ min)", r"\1 "),
        (rf"(?i)\b(?:{_MONTH} \d\d?(?:st|nd|rd|th)?|\d\d? {_MONTH}),? (\d{{4}})\b", r"1/1/\1"),  # A date is no number.
        # The rest are LaTeX.
        (r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ","),
        (r"\\(?:text|mathrm|textbf|mathbf)\{([^{}]*)\}", r"\1"),
        (r"(\d?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", lambda m: f"{m[1]}{' ' if m[1] else ''}{m[2]}/{m[3]}"),
        (r"\^\{?\\circ\}?", "°"),
        (r"\^\{([+-]?\d+)\}", r"^\1"),
        (r"\\times|\\cdot", "*"),
        (r"\\(?=[$%])|\\[,;!]", ""),
        (r"(?<![\\\w])\$(?=[-\d])([^$ ]+)\$(?!\d)", r"\1"),
    ]
]
_BOXED = regex.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_HAN_DIGITS = "零\u3007一二两三四五六七八九"
_HAN_NUMBER = regex.compile(
    rf"(?!一[^十百千万萬亿億点个。]|[百千万萬亿億])[{_HAN_DIGITS}十百千万萬亿億]{{1,40}}(?:点[{_HAN_DIGITS}]+)?"
)


class Quantity(NamedTuple):
    value: Fraction | None
    """None for digits that are not one number: a time, a date, a range or a bound."""
    unit: str = ""
    decimal_comma: bool = False


def final_answer(text: str) -> str:
    """The part that a worked solution marks as its result, as GSM8K and MATH do. Otherwise all of it."""
    if boxed := _BOXED.findall(text):
        return boxed[-1]
    marked = regex.search(r"(?<!#)#### *(\S*\d[^\n]*)\s*\Z", text)
    return marked[1].strip() if marked else text


def quantities(value: Any) -> list[Quantity]:
    """The numbers in a value. Those written in words count only where it has none in digits."""
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
        finite = isinstance(value, numbers.Rational) or math.isfinite(value)
        return [Quantity(Fraction(value if isinstance(value, int) else str(value)) if finite else None)]
    text = normalized(final_answer(str(value)).replace("\N{MINUS SIGN} ", "\N{MINUS SIGN}"))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    # How accounts write a negative amount.
    text = regex.sub(r"^\((\p{Sc}[\d,.]+|\d+,\d{3}[\d,.]*)\)$|^(\d[\d,.]*)-$", r"-\1\2", text)
    return list(_read(text if regex.search(r"\d", text) else _in_digits(text)))


def bare_number(value: Any) -> Fraction | None:
    """The number, if the value is one number and nothing else but perhaps a currency."""
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(normalized(value).removesuffix(".").removeprefix("+"))
        if not match or (match["unit"] and match["unit"].lower() not in CURRENCIES):
            return None
        return _quantity(match).value
    return quantities(value)[0].value if isinstance(value, numbers.Real | Decimal) else None


def agree(actual: Quantity, label: Quantity, tolerance: float = 0.0, relative: float = 0.0) -> bool:
    """Compared in the label's unit. Beside a plain number, 50% stands for both 50 and 0.5, as in Math-Verify."""
    if actual.value is None or label.value is None:
        return False
    readings = [convert(actual.value, actual.unit, label.unit)]
    if not (actual.unit and label.unit) and (actual.unit or label.unit) in _COUNTS:
        readings.append(actual.value * _COUNTS.get(actual.unit, 1) / _COUNTS.get(label.unit, 1))
    return any(close(reading, label.value, tolerance, relative) for reading in readings)


def close(actual: Fraction | None, label: Fraction | None, tolerance: float = 0.0, relative: float = 0.0) -> bool:
    if actual is None or label is None:
        return False
    gap = abs(actual - label)
    # Fractions are allowed a float's rounding error; whole numbers, which may be long ids, are not.
    rounding = 0 if actual.denominator == label.denominator == 1 else min(abs(label) / 10**12, Fraction(1, 10**6))
    return gap <= max(Fraction(str(tolerance)), Fraction(str(relative)) * abs(label)) + rounding


def _read(text: str) -> Iterator[Quantity]:
    held: Quantity | None = None
    last: Any = None
    for match in _QUANTITY.finditer(text):
        quantity = _quantity(match)
        before = text[max(match.start() - 16, 0) : match.start()]
        after = match.start("unit") if match["unit"] else match.end()
        if _QUALIFIED_BEFORE.search(before) or _QUALIFIED_AFTER.match(text, after):
            quantity = Quantity(None)
        joined = _joined(held, quantity, last, match) if held else None
        if held and not joined:
            yield held
        held, last = joined or quantity, match
    if held:
        yield held


def _joined(first: Quantity, second: Quantity, left: Any, right: Any) -> Quantity | None:
    """What two neighbours make together, or None if they are separate numbers."""
    gap, lead = left.string[left.end() : right.start()], left.string[max(left.start() - 30, 0) : left.start()]
    if gap.strip() == "to" and _CHANGED_FROM.search(lead):
        return None
    subtracted = not gap.strip(" ") and not left["unit"] and (right["sign"] or "").strip() in ("-", "minus")
    if _JOINED.fullmatch(gap) or subtracted or (gap == " and " and lead.lower().endswith("between ")):
        return Quantity(None)
    if gap == "分之":
        return Quantity(second.value / first.value if first.value and second.value else None)
    if gap not in ("", " ", " and ") or not first.value or second.value is None or right["sign"]:
        return None
    rest = None
    if left["scale"] and not left["unit"] and second.value < _SCALES[left["scale"].lower()]:  # 3万5千
        first, rest = first._replace(unit=first.unit or second.unit), second.value
    elif is_smaller(second.unit, first.unit):  # 2 hours 30 minutes
        rest = convert(second.value, second.unit, first.unit)
    if rest is None or first.value is None:
        return None
    return first._replace(value=first.value + (rest if first.value > 0 else -rest))


def _quantity(match: Any) -> Quantity:
    digits, decimal_comma = _plain_digits(match["digits"] or "")
    try:
        value = (
            Fraction(digits) if digits else int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
        )
        value = value ** int(match["power"] or 1) * Fraction(10) ** int(match["tens"] or 0)
    except ValueError, ZeroDivisionError:
        return Quantity(None)
    value += Fraction(1, 2) if match["half"] else 0
    value *= math.prod(_SCALES[scale.lower()] for scale in match.captures("scale"))
    value *= _LETTER_SCALES[match["letter"].lower()] if match["letter"] else 1
    unit = regex.sub(r"(?i)^per ?cent$", "%", match["currency"] or match["unit"] or "")
    return Quantity(-value if match["sign"] else value, unit, decimal_comma)


def _plain_digits(written: str) -> tuple[str, bool]:
    """The digits without marks between thousands, and whether they follow the custom of the decimal comma."""
    digits = regex.sub(r"[ '_]", "", written)
    if regex.fullmatch(r"(?!0)\d{1,3}(?:,\d{2,3})*,\d{3}(?:\.\d+)?", written):
        return digits.replace(",", ""), False
    if regex.fullmatch(r"\d+,\d+|\d{1,3}(?:\.\d{3})+,\d+|\d{1,3}(?:\.\d{3}){2,}", digits):
        return digits.replace(".", "").replace(",", "."), True
    return digits, False


def _in_digits(text: str) -> str:
    from text_to_num import alpha2digit

    text = regex.sub(r"(?i)\b(?:(?:no|any|some|this|that|which|the|each) one|one (?:of|another))\b", "", text)
    text = regex.sub(r"(?i)\b(?:a|one) (?=half|third|quarter|fifth|tenth|dozen)|^(?=half\b)", "one ", text)
    text = alpha2digit(regex.sub(r"(?i)\bone[- ]third\b", "1/3", text), "en", 0)
    text = regex.sub(r"(\d+)[- ](half|halves|quarters?)\b", lambda m: f"{m[1]}/{_PARTS[m[2]]}", text)
    text = regex.sub(r"(\d+) (\d+)(?:rd|th)s?\b", r"\1/\2", text)
    text = regex.sub(r"(\d)/(\d+) (?:of )?(?:a )?(\d+)", lambda m: f"{int(m[1]) * int(m[3])}/{m[2]}", text)
    text = regex.sub(r"\d+(?:st|nd|rd|th)\b", "", text)
    return _HAN_NUMBER.sub(lambda number: _from_han(number[0]), text)


def _from_han(written: str) -> str:
    whole, _, decimals = written.replace("两", "二").partition("点")
    total = section = digits = 0
    for value in (int(unicodedata.numeric(character)) for character in whole):
        if value < 10:
            digits = 10 * digits + value
        elif value < 10**4:
            section, digits = section + (digits or 1) * value, 0
        else:
            total = (total + section + digits) * value if total < value else total + (section + digits) * value
            section = digits = 0
    fraction = "".join(str(int(unicodedata.numeric(character))) for character in decimals)
    return f"{total + section + digits}.{fraction}".removesuffix(".")
