"""Splitting text into the words that `exact_match` and `f1` compare."""

import string
import unicodedata

import regex

_SUPERSCRIPTS = regex.compile(r"[⁺⁻]?[⁰¹²³⁴-⁹]+")
_FRACTIONS = regex.compile(r"[¼-¾⅐-⅞]")
_MARKS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2018\u2019\u02bc\u2032", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufe0f\ufeff", "")
    | {"\u2044": "/", "\u066b": ".", "\u066c": ",", "\u066a": "%"}
)

_WRAPPED = regex.compile(r"""(["'`]+)(.+)\1\.?|\(([^(),]+)\)\.?|\[([^][,]+)\]\.?""", regex.DOTALL)
_EMPHASIS = regex.compile(r"(?<![\w*])(\*{1,3}|_(?!_))([^\s*][^*\n]{0,500})(?<=\S)\1(?![\w*])")
_FORMULA = regex.compile(r"[=<>+*/^|\\@]|\b(?:\w|\d+) ?- ?[\w(]\b|\w[(\[]|[{}]|[(\[] ?-?[\d.]+ ?,")
_INITIALS = regex.compile(r"(?<![\w.])(?:\p{L}{1,2}\.)+\p{L}\b")
_THOUSANDS = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:[, ]\d{3})+(?!,?\d)")
_WORD = r"[\p{L}\p{M}\p{N}]"
_SIGNIFICANT = [
    rf"(?:(?<![\w.])\.(?=\d))?{_WORD}+(?:(?<=\d)\.\d{_WORD}*)*",
    r"[^\p{P}\s`]|[%‰‱*/\\&@#§]",
    # A factorial, and the dot inside a name such as os.path, but not the one of "St.Louis".
    r"(?<=(?<![\w'])[i-z]|[-+] ?\w\))!|(?<=\p{L}\w)(?<!\b(?:st|mt|mr|ms|mrs|dr))\.(?=\p{L}\w)",
    r"!(?==|\w)|(?<=\d)!|(?<=\d):(?=\d)|(?<=\d)['\"](?!\p{L})|(?<!\S)[._](?=\p{L})|(?<= )\?+(?= )",
    # A sign, a flag or a grade such as AB-, or a minus between numbers and letters. Any other hyphen joins words.
    r"(?<![\w-])-+(?=[\w.($€£])|(?<=\w)-+(?!\S*\w)|(?<!\p{L}{2} ?|-)-(?!-| ?\p{L}{2})",
]
_PROSE_TOKEN = regex.compile("|".join(_SIGNIFICANT))
_FORMULA_TOKEN = regex.compile("|".join([*_SIGNIFICANT, r"[][(){}'\"]|(?<=\w)[-._:?](?=[\w(=])"]))
# Before a single word, a capital A is as often a name: a blood group, a key, a grade.
_ARTICLE = regex.compile(
    r"(?:(?i:the|an)|a|A(?= +\w+ +\w))\s+(?!(?:and|or|to|is|vs|positive$|negative$|plus$|minus$)\b)(?=[\"']?\w\w)"
)

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = regex.compile(r"\b(?:a|an|the)\b")
_NOT_ENGLISH = regex.compile(r"[^\P{L}\p{Latin}]|[¿¡«»„\u3001\u3002]")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_PIECE = regex.compile(rf"(?=[{_UNSPACED}])\X|[^{_UNSPACED}]+")


def normalized(text: str) -> str:
    """One spelling for each character. Unicode's own folding would turn 10² into 102, and 1½ into 11/2."""
    if not text.isascii():
        text = _FRACTIONS.sub(r" \g<0>", _SUPERSCRIPTS.sub(r"^\g<0>", text))
        text = unicodedata.normalize("NFKC", text).translate(_MARKS)
    return text.strip()


def same_words(first: str, second: str) -> bool:
    """Equal apart from case, spacing, a leading article and punctuation that carries no meaning."""
    one, other = _unwrapped(first), _unwrapped(second)
    return _tokens(one) == _tokens(other) or _tokens(_without_article(one)) == _tokens(_without_article(other))


def squad_words(text: str) -> list[str]:
    """The tokens of SQuAD's scorer (Rajpurkar et al., 2016).

    Other languages are split as by MLQA's (Lewis et al., 2020): any punctuation goes, and a script that is written
    without spaces counts by the character.
    """
    words = _ARTICLES.sub(" ", unicodedata.normalize("NFC", text).lower().translate(_ASCII_PUNCTUATION)).split()
    return [piece for word in words for piece in (_pieces(word) if _NOT_ENGLISH.search(word) else [word])]


def _pieces(word: str) -> list[str]:
    return _PIECE.findall(regex.sub(r"\p{P}", "", unicodedata.normalize("NFKC", word)))


def _unwrapped(text: str) -> str:
    """Without the quotes, brackets or Markdown that a model puts around an answer."""
    text = _EMPHASIS.sub(r"\2", normalized(text))
    wrapped = _WRAPPED.fullmatch(text)
    return (wrapped[2] or wrapped[3] or wrapped[4]).strip() if wrapped else text


def _without_article(text: str) -> str:
    article = _ARTICLE.match(text)
    return text[article.end() :] if article else text


def _tokens(text: str) -> list[str]:
    text = _THOUSANDS.sub(lambda number: regex.sub("[, ]", "", number[0]), text.casefold())
    if _FORMULA.search(text):
        return _FORMULA_TOKEN.findall(text)
    bare = _INITIALS.sub(lambda initials: initials[0].replace(".", ""), regex.sub(r"(?<=\w)'(?=\p{L})", "", text))
    tokens = _PROSE_TOKEN.findall(bare)
    return [piece for token in tokens for piece in _PIECE.findall(token)] or text.split()
