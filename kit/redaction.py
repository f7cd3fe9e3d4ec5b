"""Keeping secrets out of traces, artifacts, error text and logs."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from kit.errors import KitError

MASK = "[REDACTED]"
# A shorter value is a setting ("true", "none") that would mask ordinary words all over a trace.
SHORTEST_SECRET = 8
MADE_UP = "MADEUP"  # Marks a key that `kit.personal_data` wrote.
KEY_PREFIX = (
    r"sk-(?:proj-|ant-)?|[sr]k_(?:live|test)_|(?:hf|gsk|lsv2|gh[posu]|github_pat)_|(?:xai|glpat|xox.)-|A[KS]IA|AIza"
)

_NAME = (
    r"(?:api[_-]?key|(?:access|secret|private|license|subscription|account)[_-]key|secret|passw(?:or)?d|passphrase"
    r"|(?:access|auth|api|bearer|refresh|session|id|hf|bot|security)[_-]?token|authorization|credentials?)"
)
_SECRET_FIELD = re.compile(rf"{_NAME}$|^(?:set-)?cookie$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"(?:{_NAME}|(?:^|_)(?:token|pass)|._pwd)(?:_\w{{1,12}})?$", re.IGNORECASE)
_SETTING_VARIABLE = re.compile(r"_(?:FILE|PATH|DIR|NAME|TYPE|MODE|LIMIT|POLICY|HEADER|FIELD|LABEL|PROVIDER)$", re.I)
_KEY_VARIABLE = re.compile(r"(?:^|_)(?:key|pat)(?:_\d+)?$", re.IGNORECASE)
# A bare "token" is as often a word of text or a page marker; only a long unbroken one counts.
_TOKEN_FIELD = re.compile(r"(?:^|[_-])token$", re.IGNORECASE)
_TOKEN_VALUE = re.compile(r"\S{12,}\Z")
_ANY_VALUE = re.compile("")
_WORDS = re.compile(r"[a-z]{1,14}(?:[_.-][a-z]{1,14})*")
# Names that also have an everyday sense, as in {"prior_authorization": "approved"}.
_EVERYDAY_FIELD = re.compile(r"(?i)(?:authorization|^credentials?|^cookie)$|^(?:has|is|needs|forgot|reset|change)[_-]")
_NOT_PROSE = re.compile(r"(?i)(?:bearer|basic|token) |(?!(?:[a-z]{1,14}(?:[ ,.'_-]+|\Z))+\Z)")
_NOT_SENTENCE = re.compile(r"(?!\w+(?: \w+,?){2,}[.!?]\Z)")
# What people write where a secret would go: a template's slot, a variable, a row of stars, "your-api-key".
_PLACEHOLDER = re.compile(
    rf"(?:Bearer )?(?:(?:{KEY_PREFIX})?(?:{MADE_UP}[A-Z]{{5}}X*|[*•xX.…_-]{{3,}}"
    r"|(?i:your[\w -]{0,30}(?:key|token|secret|password|here)))"
    r"|<[\w -]+>|\[[A-Z_ ]+\]|[$#]?\{\{? ?[A-Za-z_][\w.]* ?\}?\}|\$(?:[A-Z_]+|[a-z_]+|\d)|%s|%\(\w+(?:\)s)?"
    r"|%[A-Z_]+%|\?|(?i:none|null|true|false|yes|no|n/a|string|required|optional|missing|unknown|redacted"
    r"|placeholder|anything|not[ _-](?:needed|set|used|required|provided)))"
)
# Unquoted, a value may be code that fetches the secret: a bound parameter, a call, an attribute or a variable.
_VARIABLE_WORD = r"(?:new|old|current|user|db|input|hash|hashed|api|access|auth|key|token|secret|password|passwd|pwd?)"
_CODE = re.compile(
    rf"(?:[:@][a-z_]+|[:@]?(?:[a-z_]+\.)*(?i:{_VARIABLE_WORD}(?:_?{_VARIABLE_WORD})*)"
    r"|[A-Z_]+_(?:KEY|TOKEN|SECRET|PASSWORD)|(?:self|os|process|settings|config|args|request)\.[A-Za-z_.]+)[.`]*"
    r"|[A-Za-z_][A-Za-z_.]*\d{0,3}[(\[][a-z_.:$?]*"
)
_ONE_WORD = re.compile(r"[A-Z]?[a-z]{1,10}")
_NAME_HINTS = ("key", "secret", "passw", "passphrase", "token", "authorization", "credential", "cookie")
# Such a word is common in prose. It is a hint only where a value follows it.
_ASSIGNMENTS = {hint: re.compile(rf"""{hint}(?:d|ord|s)?\\?["']?\s?[:=]""") for hint in _NAME_HINTS}
_ASSIGNMENTS["key"] = re.compile(r"""key(?<!"key)\\?["']?\s?[:=]""")
_ASSIGNMENTS["token"] = re.compile(r"""token\\?["']?\s?[:=]""")

# Each rule is (lower-case hints, pattern). Looking for a hint costs a hundredth of running the pattern.
# Group 1, where a pattern has one, is the context to keep.
_RULES = [
    (hints, re.compile(pattern))
    for hints, pattern in [
        (("private key",), r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?s:.*?)(?:-----END [A-Z ]+-----|\Z)"),
        (("://",), r"(://[^\s:/@\"']{0,256}:)(?!\d+[/?])[^\s/\"']{1,256}(?=@)"),
        (("bearer",), r"(?i)(bearer\s+)(?=[a-z]{0,24}[\d._~+/=-][\w~+/=-]|[a-z]{24})[\w.~+/=-]{8,}"),
        (("basic",), r"(?i)(authorization\W{1,6}basic\s+)[\w+/=]{8,}"),
        (
            ("sk-", "sk_", "rk_"),
            r"(?<![A-Za-z0-9])(?:sk-(?=[a-z-]{0,40}[A-Z\d_])[\w-]{16,}|[sr]k_(?:live|test)_\w{16,})",
        ),
        (("hf_", "gsk_", "lsv2_", "xai-"), r"(?:hf_|gsk_|xai-)[A-Za-z0-9]{30,}|lsv2_\w{30,}"),
        (("ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-"), r"(?:gh[posu]_|github_pat_|glpat-)[\w-]{20,}"),
        (("akia", "asia", "aiza"), r"A[KS]IA[0-9A-Z]{16}\b|AIza[\w-]{35}"),
        (("xox",), r"xox[abprs]-[\w-]{10,}"),
        (("eyj",), r"(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"),
        (_NAME_HINTS, rf"(?i)({_NAME}[\"']? ?[:=] ?([\"']))(?:(?!\2)[^\n]){{1,4096}}(?=\2)"),
        (_NAME_HINTS, rf"(?i)((?:{_NAME}|[?&](?:key|token))=)(?![=<])[^\s\"'&,;)]{{6,}}"),
        (_NAME_HINTS, rf"(?i)({_NAME}: )(?=[a-z]{{0,64}}[\d_!@#$%])[^\s\"',;]{{8,}}"),
    ]
]
_added_patterns: list[re.Pattern[str]] = []
_added_secrets: set[str] = set()


def add_pattern(regex: str | re.Pattern[str]) -> None:
    """Mask every match of `regex` from now on, wherever the kit masks secrets."""
    try:
        pattern = re.compile(regex)
    except re.error as error:
        raise KitError(f"{regex!r} is not a regular expression: {error}.") from error
    if pattern.match(""):
        raise KitError(f"{regex!r} matches empty text, so it would match everywhere. Make it need a character.")
    if pattern not in _added_patterns:
        _added_patterns.append(pattern)


def add_secret(value: str) -> None:
    """Mask this exact value from now on: for a key that has no telling shape and is in no environment variable."""
    if len(value) >= SHORTEST_SECRET and not _PLACEHOLDER.fullmatch(value):
        _added_secrets.add(value)


def is_secret_field(name: object, value: object) -> bool:
    """Whether a mapping's entry is a secret by its name, whatever the value looks like."""
    if not (isinstance(name, str) and isinstance(value, str) and value):
        return False
    shape = _secret_shape(name)
    return bool(shape and shape.match(value) and not _PLACEHOLDER.fullmatch(value))


@lru_cache(maxsize=4096)
def _secret_shape(name: str) -> re.Pattern[str] | None:
    """What a value under this name must look like to be a secret. Cached, since the same names come again and again."""
    if _SECRET_FIELD.search(name):
        return _NOT_PROSE if _EVERYDAY_FIELD.search(name) else _NOT_SENTENCE if name == "secret" else _ANY_VALUE
    return _TOKEN_VALUE if _TOKEN_FIELD.search(name) else None


class Redactor:
    """The rules and the secrets known at this moment. Reuse one for many values: reading the environment is slow."""

    def __init__(self, mask: Callable[[str], str] | None = None) -> None:
        """`mask` gives the text that replaces a secret, if that is not to be `MASK`."""
        variables = ((name, os.environ.get(name, "")) for name in filter(_is_secret_name, os.environ))
        found = {value for name, value in variables if _is_secret_variable(name, value)}
        self._secrets = sorted(found | _added_secrets, key=len, reverse=True)
        self._patterns = list(_added_patterns)
        self._mask = mask or _masked

    def text(self, text: str) -> str:
        for secret in self._secrets:
            if secret in text:
                text = _occurrences(secret, secret in _added_secrets).sub(partial(_replace, self._mask), text)
        text = _mask_short(text) if len(text) < 64 and self._mask is _masked else _mask_shapes(text, self._mask)
        for pattern in self._patterns:
            text = pattern.sub(lambda match: self._mask(match[0]), text)
        return text

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.value(k): self._mask(v) if is_secret_field(k, v) else self.value(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self.value(item) for item in value)
        return value

    def json(self, document: str) -> str:
        """Redact a JSON document, which stays valid. Most hold no hint of a secret and are never parsed."""
        if not self._may_hide_a_secret(document):
            return document
        value = json.loads(document)
        masked = self.value(value)
        return document if masked == value else json.dumps(masked, ensure_ascii=False)

    def _may_hide_a_secret(self, document: str) -> bool:
        if self._patterns or "\\u" in document:
            return True
        return _has_hint(document.lower(), _ALL_HINTS) or any(_escaped(s) in document for s in self._secrets)


_ALL_HINTS = tuple({hint: None for hints, _ in _RULES for hint in hints})


def _masked(secret: str) -> str:
    return MASK


@lru_cache(maxsize=256)
def _occurrences(secret: str, added: bool) -> re.Pattern[str]:
    """A password that is a plain word is a secret only where it is given as one, and never inside a longer word."""
    if _ONE_WORD.fullmatch(secret) and not added:
        return re.compile(rf"""((?i:{_NAME})(?: is |["']? ?[:=] ?| (?=["']))["']?|\w:(?={secret}@)){secret}\b""")
    if _WORDS.fullmatch(secret) or secret.isdecimal():
        return re.compile(rf"(?<![A-Za-z\d_]){re.escape(secret)}(?![A-Za-z\d_])")
    return re.compile(re.escape(secret))


def _replace(mask: Callable[[str], str], match: re.Match[str]) -> str:
    before = match[1] if match.re.groups else ""
    secret = match[0][len(before) :]
    if _PLACEHOLDER.fullmatch(secret) or (before.endswith(("=", ": ")) and _CODE.fullmatch(secret)):
        return match[0]
    return before + mask(secret)


def _mask_shapes(text: str, mask: Callable[[str], str] = _masked) -> str:
    lowered = text.lower()
    for hints, pattern in _RULES:
        if _has_hint(lowered, hints):
            text = pattern.sub(partial(_replace, mask), text)
    return text


_mask_short = lru_cache(maxsize=4096)(_mask_shapes)  # Field names and labels repeat in every row.


def _has_hint(lowered: str, hints: tuple[str, ...]) -> bool:
    for hint in hints:  # noqa: SIM110 - a generator would double the cost of the hottest loop in tracing.
        if hint in lowered and (hint not in _ASSIGNMENTS or _ASSIGNMENTS[hint].search(lowered)):
            return True
    return False


@lru_cache(maxsize=256)
def _escaped(secret: str) -> str:
    return json.dumps(secret, ensure_ascii=False)[1:-1]


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_VARIABLE.search(name) or _KEY_VARIABLE.search(name)) and not _SETTING_VARIABLE.search(name)


def _is_secret_variable(name: str, value: str) -> bool:
    if len(value) < SHORTEST_SECRET or _PLACEHOLDER.fullmatch(value):
        return False
    # SORT_KEY=question names a field, and masking it would spoil every trace.
    return bool(_SECRET_VARIABLE.search(name)) or not _WORDS.fullmatch(value)


def redact(text: str) -> str:
    """`text` with API keys, tokens, passwords, private keys and secret environment values masked."""
    return Redactor().text(text)


def redact_value(value: Any) -> Any:
    """A copy of nested mappings, lists and tuples with every secret masked. Other objects pass unchanged."""
    return Redactor().value(value)
