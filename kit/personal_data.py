"""Replaces personal data and keys with made-up values of the same shape, so that a demo can be saved and shared.

A pattern proposes each candidate, and `phonenumbers`, `stdnum` or `ipaddress` confirms it. Digits that could as well be
an order number also need a telling word before them, or a telling field name. What is found in one place is then
replaced in every place, however it is spaced.
"""

import hashlib
import ipaddress
import random
import re
import string
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any

import phonenumbers
from stdnum import iban, luhn

from kit.redaction import KEY_PREFIX, MADE_UP, Redactor, is_secret_field

# Each is (a real value, its stand-in). Numbers are given without separators, and both have the same length.
Found = Iterator[tuple[str, str]]

_BINARY = re.compile(r"(data:[\w/+.-]+;base64,[\w+/=-]+|\A[A-Za-z\d+/\r\n]{256,}={0,2}\s*\Z)")
_BINARY_OR_ESCAPE = re.compile(rf"({_BINARY.pattern[1:-1]}|\\[nrt])")  # In JSON text, \n is no part of the next word.
_GAP = r"[ \u00a0.()/\u2013-]{0,3}"
_START, _END = r"(?<![A-Za-z\d])(?<!\d\.)", r"(?![A-Za-z\d]|[.,]\d{1,2}\b)"
_PIECE = re.compile(rf"{_START}[A-Za-z\d]+")
_NEXT_PIECE = re.compile(rf"{_GAP}([A-Za-z\d]+)")
_AT_END = re.compile(_END)
_LONGEST_NUMBER = 34  # An IBAN.

_EMAIL = re.compile(r"(?<![A-Za-z\d.+%-])[A-Za-z\d][A-Za-z\dÀ-ɏ_.+%'-]{0,63}@(?:[A-Za-z\dÀ-ɏ-]{1,63}\.)+[A-Za-z]{2,24}")
_NOT_A_PERSON = re.compile(
    r"(?:abuse|accounts?|accounting|admin|billing|careers|compliance|contact|customer.?(?:care|service)|engineering"
    r"|appointments|bookings?|claims|complaints|disputes|[ei]nquiries|escalations?|fraud|invoices|reception|technology"
    r"|feedback|finance|git|hello|help|helpdesk|hr|info|it|jobs|legal|marketing|no.?reply|office|ops|orders|payments"
    r"|postmaster|press|privacy|refunds|returns|sales|security|service|shipping|support|team|tech|technical|webmaster)"
    r"(?:[._-](?:team|support|desk))?@.*|user-[a-z]{5}@example\.com|.*@\dx\.[a-z]+"  # As in logo@2x.png.
)
_CARD = re.compile(rf"{_START}(?=(\d{{13,19}}|\d{{4}}([ \u00a0.-])\d{{4,6}}\2\d{{4,5}}(?:\2\d{{4}})?){_END})")
_ISSUED = re.compile(r"(?:4|5[1-5]|2[2-7]|35|6[0245])\d{14,15}(?<=\d{16})|3[47]\d{13}|3[068]\d{12}|62\d{17}")
_IBAN = re.compile(rf"{_START}(?=([A-Za-z]{{2}}\d\d(?:[ \u00a0-]?[A-Za-z\d]){{11,30}}))")
_PHONE = re.compile(rf"{_START}(?<![\d#$€£]-)(?<![#$€£])\+?\(?\d(?:{_GAP}\d){{6,30}}")
_AMERICAN = re.compile(r"(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}")
_GROUPED = re.compile(r"\(?0[1-9]\d{0,3}\)?(?: \d{2,8}){1,4}|[2-9]\d\d \d{3} \d{4}")
_DATE_OR_AMOUNT = re.compile(
    r"\d{4}([./-])\d\d?\1\d\d?\b|\d\d?([./-])\d\d?\2\d{4}\b|\+?\d+\.\d+$|\+?\d{1,3}(?:[ .]000)+$"
)
_REGIONS = ("US", "GB", "DE", "FR", "IN", "AU", "ES", "IT", "NL", "BR", "CN", "JP")
_IP = re.compile(
    r"(?<![A-Za-z\d.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?[A-Za-z\d])|(?<![\w:])(?:[\da-fA-F]{0,4}:){3,7}[\da-fA-F]{1,4}\b"
)
_ANY_ID = re.compile(rf"{_START}(?:[A-Z]{{2}} )?[A-Za-z]{{0,6}}\d(?:[ .-]?\d|[A-Z]){{4,19}}(?:[ -]?[A-Z]\b)?{_END}")
# The national ids whose written form and checksum are telling enough alone, by their module in `stdnum`.
_ID_FORMS = {
    name: re.compile(rf"{_START}(?<!-){form}(?!-\d){_END}")
    for name, form in {
        "us.ssn": r"\d{3}-\d\d-\d{4}",
        "us.itin": r"9\d\d-\d\d-\d{4}",
        "br.cpf": r"\d{3}\.\d{3}\.\d{3}-\d\d",
        "ch.ssn": r"756\.\d{4}\.\d{4}\.\d\d",
        "cn.ric": r"\d{6}(?:19|20)\d{9}[\dX]",
        "es.dni": r"\d{8}-?[A-Z]",
        "es.nie": r"[XYZ]-?\d{7}-?[A-Z]",
        "fi.hetu": r"\d{6}[A-]\d{3}[\dA-Y]",
        "fr.nir": r"[12] \d\d \d\d \d\d \d{3} \d{3} \d\d",
        "in_.aadhaar": r"(?<!\d )[2-9]\d{3} \d{4} \d{4}(?! \d)",
        "it.codicefiscale": r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]",
        "kr.rrn": r"\d{6}-[1-4]\d{6}",
        "mx.curp": r"[A-Z]{4}\d{6}[HM][A-Z]{5}[A-Z\d]\d",
    }.items()
}
# The last of these words before a number says what it is.
_CUES = re.compile(
    r"(?<![a-zà-ÿ])(?:(?P<id>ssn|social security|national (?:id|insurance)|nino|ni number|passport|itin"
    r"|tax ?(?:payer )?id|aadhaar|cpf|dni|bsn|pesel|personnummer|nhs|steuer.?id|(?-i:SIN)"
    r"|driver'?s? licen[cs]e|id card|身份证)"
    r"|(?P<phone>(?:tele|cell)?phone|tel|mobile|cell|fax|call|text me|sms|whatsapp|reach me|my number|t[eé]l[eé]fono?"
    r"|téléphone|电话|手机)|(?P<card>card|visa|mastercard|amex)|(?P<ip>ip|host|server|dns)"
    r"|(?P<other>order|invoice|tracking|ref|reference|ticket|sku|isbn|serial|imei|transaction|booking|part|version"
    r"|firmware|build|section|amount|total|price|balance|timestamp|id)"
    r"(?=(?:\W|\b(?:number|no|id|code|is|was|of)\b)*$))(?![a-z])",
    re.IGNORECASE,
)


def replace_personal_data(value: Any, keep: str = "") -> Any:
    """A copy of JSON-like data with made-up e-mail addresses, cards, IBANs, phones, national ids, IPs and keys.

    A value gets the same stand-in in every process, and a stand-in is left alone. So is what occurs in `keep`.
    """
    secrets: dict[str, str] = {}
    words: dict[str, str] = {}
    numbers: dict[str, str] = {}

    def note_secret(secret: str) -> str:
        return secret if secret in keep else secrets.setdefault(secret, _made_up_key(secret))

    def replace_secrets(text: str, field: str) -> str:
        return note_secret(text) if is_secret_field(field, text) else redactor.text(text)

    def note(text: str, field: str) -> str:
        for finder, found in ((_emails, words), (_ips, words), (_numbers, numbers)):
            for real, made_up in finder(text, field):
                found.setdefault(real, made_up)
        return text

    redactor = Redactor(note_secret)
    value = _map_texts(_map_texts(value, replace_secrets, _BINARY), note, _BINARY_OR_ESCAPE)
    words |= {secret.lower(): key for secret, key in secrets.items() if len(secret) > 5 and not secret.isalpha()}
    if not (words or numbers):
        return value
    words = {real: made_up for real, made_up in words.items() if _with_words(keep, {real: made_up}) == keep}
    kept = [real.lstrip("0") for _, _, real in _number_spans(keep, numbers)]
    numbers = {real: made_up for real, made_up in numbers.items() if not any(real[-7:] == each[-7:] for each in kept)}
    return _map_texts(value, lambda text, _: _with_numbers(_with_words(text, words), numbers), _BINARY_OR_ESCAPE)


def _map_texts(value: Any, change: Callable[[str, str], str], skip: re.Pattern[str], field: str = "") -> Any:
    if isinstance(value, str):
        changed = "".join(part if index % 2 else change(part, field) for index, part in enumerate(skip.split(value)))
        return value if changed == value else changed
    if type(value) is int and value > 999_999:
        return int(text) if (text := change(str(value), field)).isdecimal() else value
    if isinstance(value, Mapping):
        return {_map_texts(key, change, skip): _map_texts(item, change, skip, str(key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_texts(item, change, skip, field) for item in value)
    return value


def _with_words(text: str, words: dict[str, str]) -> str:
    lowered = text.lower()
    if not (present := sorted((real for real in words if real in lowered), key=len, reverse=True)):
        return text
    pattern = rf"(?i)(?<![a-z\d])(?<![a-z\d]\.)(?:{'|'.join(map(re.escape, present))})(?![a-z\d])"
    return re.sub(pattern, lambda match: words.get(match[0].lower(), match[0]), text)


def _number_spans(text: str, numbers: Mapping[str, str]) -> Iterator[tuple[int, int, str]]:
    """Where each of the numbers occurs, however it is spaced. Of two that start together, the longer counts."""
    done = 0
    for first in _PIECE.finditer(text) if numbers else ():
        joined, end, longest = "", first.start(), None
        while first.start() >= done and len(joined) < _LONGEST_NUMBER and (piece := _NEXT_PIECE.match(text, end)):
            joined, end = joined + piece[1].upper(), piece.end()
            if joined in numbers and _AT_END.match(text, end):
                longest = (first.start(), end, joined)
        if longest:
            done = longest[1]
            yield longest


def _with_numbers(text: str, numbers: Mapping[str, str]) -> str:
    characters = list(text)
    for start, end, real in _number_spans(text, numbers):
        made_up = iter(numbers[real])
        characters[start:end] = [next(made_up) if old.isalnum() else old for old in text[start:end]]
    return "".join(characters)


def _cue(match: re.Match[str], field: str) -> str | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", field) if match.start() < 40 else ""
    before = match.string[max(match.start() - 40, 0) : match.start()].replace("_", " ")
    cues = list(_CUES.finditer(re.split(r"\d{3}|[.!?]\s(?=[A-Z][a-z])", f"{name} {before}")[-1]))
    return cues[-1].lastgroup if cues else None


def _random(real: str) -> random.Random:
    """Seeded with so few bits that a stand-in fits too many values to be traced back to one."""
    return random.Random(hashlib.sha256(real.encode(errors="replace")).hexdigest()[:5])


def _scrambled(text: str, real: str) -> str:
    pick = _random(real).choice
    return "".join(pick(string.digits if old.isdigit() else string.ascii_uppercase) for old in text)


def _compact(text: str) -> str:
    return "".join(filter(str.isalnum, text)).upper()


def _made_up_key(secret: str) -> str:
    prefix = match[0] if (match := re.match(KEY_PREFIX, secret)) else ""
    return f"{prefix}{MADE_UP}{_scrambled('AAAAA', secret)}".ljust(min(len(secret), 64), "X")


def _emails(text: str, field: str) -> Found:
    for match in _EMAIL.finditer(text) if "@" in text else ():
        address = match[0].lower()
        in_url = re.search(r"://[^\s/]*$", text[max(match.start() - 80, 0) : match.start()])
        if not (in_url or _NOT_A_PERSON.fullmatch(address)):
            yield address, f"user-{_scrambled('AAAAA', address).lower()}@example.com"


def _ips(text: str, field: str) -> Found:
    for match in _IP.finditer(text):
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            continue
        cue, pick = _cue(match, field), _random(str(address))
        like_a_version = max(address.packed) < 32 or cue == "other"
        if address.version == 6 and address.is_global and not address.is_reserved:
            yield match[0].lower(), f"2001:db8::{pick.randrange(1, 0xFFFF):x}"
        elif address.version == 4 and address.is_global and (cue == "ip" or not like_a_version):
            yield match[0], f"{pick.choice(['192.0.2', '198.51.100', '203.0.113'])}.{pick.randrange(1, 255)}"


def _numbers(text: str, field: str) -> Found:
    """Each finder sees the text without what those before it claimed, so part of an IBAN is never taken for a phone."""
    if sum(map(text.count, string.digits)) < 5:
        return
    for finder in (_ibans, _cards, _national_ids, _phones):
        if found := dict(finder(text, field)):
            yield from ((real, made_up) for real, made_up in found.items() if real != made_up)
            text = _with_numbers(text, {real: "000".ljust(len(real), ";") for real in found})


def _ibans(text: str, field: str) -> Found:
    for match in _IBAN.finditer(text):
        whole = _compact(match[1])  # It may have run on into the next words.
        for real in (whole[:end] for end in range(15, len(whole) + 1)):
            if iban.is_valid(real, check_country=False):
                no_bank = re.sub(r"\d", "0", re.sub(r"\D", "X", real[4:10]))
                account = no_bank + _scrambled(real[10:], real)
                made_up = real[:2] + iban.calc_check_digits(f"{real[:2]}00{account}") + account
                yield real, real if real[4:10] == no_bank else made_up


def _cards(text: str, field: str) -> Found:
    for match in _CARD.finditer(text):
        real, cue = _compact(match[1]), _cue(match, field)
        in_fours = len(real) == 16 and match[2]
        if (cue == "card" and (in_fours or luhn.is_valid(real))) or (
            (cue != "other" or in_fours) and _ISSUED.fullmatch(real) and luhn.is_valid(real)
        ):
            # The last four digits stay, as on a receipt, so that "the card ending in 4242" is still true.
            start = f"{real[0]}00000{_scrambled(real[6:-5], real)}"
            made_up = next(filter(luhn.is_valid, (f"{start}{digit}{real[-4:]}" for digit in string.digits)))
            yield real, real if real[1:6] == "00000" else made_up


def _national_ids(text: str, field: str) -> Found:
    found = [match for match in _ANY_ID.finditer(text) if _cue(match, field) == "id"]
    for name, form in _ID_FORMS.items():
        unlabelled = (match for match in form.finditer(text) if _cue(match, field) != "other")
        found += [match for match in unlabelled if import_module(f"stdnum.{name}").is_valid(match[0])]
    for match in found:
        real = _compact(match[0])
        if len(real) > 6 and not _DATE_OR_AMOUNT.match(match[0]):
            digits = iter("90000")  # No US number has 00 in the middle.
            made_up = re.sub(r"\d", lambda digit: next(digits, digit[0]), _scrambled(real, real))  # noqa: B023
            yield real, real if re.sub(r"\D", "", real).startswith("90000") else made_up


def _phones(text: str, field: str) -> Found:
    start, cue = 0, None
    while match := _PHONE.search(text, start):
        cue = cue if start and match.start() - start < 5 else _cue(match, field)  # A list shares its label.
        start = match.end()
        for written in _leading_parts(match[0]):
            if number := _phone(written, cue):
                real, country = str(number.national_number), str(number.country_code)
                made_up = _made_up_phone(real, country)
                for prefix in (f"00{country}", f"{country}0", country, "0", ""):
                    yield prefix + real, prefix + made_up
                start = match.start() + len(written)
                break


def _leading_parts(digits: str) -> list[str]:
    """A run of digits may go on past the phone number, into a time or a second number."""
    ends = [gap.start() for gap in re.finditer(r"(?<=\d)(?:[ /]|$)", digits[:40])]
    return [] if _DATE_OR_AMOUNT.match(digits) else [digits[:end] for end in reversed(ends)]


def _phone(written: str, cue: str | None) -> phonenumbers.PhoneNumber | None:
    if written.isdecimal() and len(written) < 9:  # As likely an amount or a date.
        return None
    american = _AMERICAN.fullmatch(written)
    plain = written.startswith("+") or (american and (cue != "other" or "(" in written))
    grouped = _GROUPED.fullmatch(written) and cue != "other" and len(_compact(written)) > 9
    if not (plain or grouped or cue == "phone") or not 6 < len(_compact(written)) < 18:
        return None
    parsed = []
    for region in _REGIONS[:1] if plain else _REGIONS:
        try:
            parsed.append(number := phonenumbers.parse(written, region))
        except phonenumbers.NumberParseException:
            continue
        if phonenumbers.is_valid_number(number) or _is_made_up_phone(str(number.national_number)):
            return number
    whole = phonenumbers.ValidationResult.IS_POSSIBLE
    possible = (number for number in parsed if phonenumbers.is_possible_number_with_reason(number) == whole)
    return next(possible, None) if plain or cue == "phone" else None


def _is_made_up_phone(number: str) -> bool:
    return bool(re.fullmatch(r"\d9\d55501\d\d|7700900\d{3}|\d0000\d{1,8}", number))


def _made_up_phone(real: str, country: str) -> str:
    digits = _scrambled(real, real)
    if _is_made_up_phone(real):
        return real
    if len(real) == 10 and country == "1":  # 555-01xx is kept for fiction, and no area code has a 9 in the middle.
        return f"{max(digits[0], '2')}9{digits[1]}55501{digits[-2:]}"
    if len(real) == 10 and country == "44":  # Ofcom keeps this range for drama.
        return f"7700900{digits[-3:]}"
    return f"{real[0]}0000{digits[5:]}"[: len(real)]
