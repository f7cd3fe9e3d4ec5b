"""Checking values against a JSON schema that someone else wrote."""

from collections.abc import Callable, Iterator
from typing import Any

import regex
from jsonschema import ValidationError, validators
from referencing import Registry


def problems(schema: dict[str, Any], value: Any) -> list[str]:
    """Each way in which the value does not fit. A schema's patterns are JavaScript's, and may hold `\\p{L}`."""
    stock = validators.validator_for(schema)
    by_name = ("patternProperties", "additionalProperties", "unevaluatedProperties")
    keywords = {name: _with_names_matched(name, stock.VALIDATORS[name]) for name in by_name if name in stock.VALIDATORS}
    own = {key: item for key, item in schema.items() if key != "$schema"}  # Or `{"$ref": "#"}` would select `stock`.
    # An empty registry, or a `$ref` in the schema could make the validator fetch a URL.
    validator = validators.extend(stock, {"pattern": _pattern, **keywords})(own, registry=Registry())
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)]


def _matches(pattern: str, text: str) -> bool | None:
    """None for a pattern that only its author's engine reads, which is no fault of the value."""
    try:
        return bool(regex.search(pattern, text))
    except regex.error:
        return None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _with_names_matched(keyword: str, check: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the stock check the names that match, spelled out, in place of each pattern."""

    def checked(validator: Any, setting: Any, value: Any, schema: Any) -> Any:
        if isinstance(value, dict) and "patternProperties" in schema:
            spelled: dict[str, Any] = {}
            for pattern, rule in schema["patternProperties"].items():
                for name in value:
                    if (found := _matches(pattern, name)) is not False:
                        rules = spelled.setdefault(f"^{regex.escape(name)}$", {"allOf": []})["allOf"]
                        rules.append(rule if found else True)
            schema = schema | {"patternProperties": spelled}
        return check(validator, schema[keyword], value, schema)

    return checked
