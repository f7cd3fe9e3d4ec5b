"""Images, audio and files inside any value: what they cost in a prompt, and keeping their bytes out of its text."""

import base64
import dataclasses
import io
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import dspy
import PIL.Image
from langchain_core.messages import HumanMessage
from pydantic import BaseModel

type Media = dspy.Image | dspy.Audio | dspy.File
MEDIA = dspy.Image, dspy.Audio, dspy.File

# Rough figures, of the order that hosted models charge.
CHARACTERS_A_TOKEN = 4
PIXELS_A_TOKEN = 750
IMAGE_TOKENS = (85, 1600)  # Providers scale a larger image down.
UNKNOWN_TOKENS = 800  # For what is only named by an address or an id.
BYTES_A_TOKEN = {"audio": 500, "text": CHARACTERS_A_TOKEN}
FILE_BYTES_A_TOKEN = 50
MOST_BYTES_A_TOKEN = 1500  # Whatever the price, a request's size is limited too.

_DATA_URI = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,[A-Za-z0-9+/]+=*")
_BLOCK_TYPES = ("image", "image_url", "audio", "input_audio", "video", "file", "document", "media")


def prompt_length(value: Any) -> int:
    """Characters in a prompt, with each image, sound or file counted as text of the same price."""
    found: list[Media] = []
    text = str(with_placeholders(value, found))
    return len(text) + CHARACTERS_A_TOKEN * sum(map(_tokens, found)) if found else len(str(value))


def media_in(value: Any) -> list[Media]:
    found: list[Media] = []
    with_placeholders(value, found)
    return found


def with_placeholders(value: Any, found: list[Media]) -> Any:
    """The value with "[image 1]" and the like in place of its media, which are added to `found` and numbered by it."""

    def placeholder(item: Media) -> str:
        if item not in found:
            found.append(item)
        return _placeholder(item, found.index(item) + 1)

    return _replaced(value, placeholder)


def with_uris(text: str, found: list[Media]) -> str:
    """The reverse of `with_placeholders`, for text."""
    for number, item in enumerate(found, 1):
        text = text.replace(_placeholder(item, number), f" {uri_of(item)} ")
    return text


def is_media_type(annotation: Any) -> bool:
    return any(issubclass(kind, MEDIA) for kind in dspy.Type.extract_custom_type_from_annotation(annotation))


def uri_of(item: Media) -> str:
    if isinstance(item, dspy.Audio):
        return f"data:audio/{item.audio_format};base64,{item.data}"
    return item.url if isinstance(item, dspy.Image) else item.file_data or ""


def _placeholder(item: Media, number: int) -> str:
    return f"[{type(item).__name__.lower()} {number}]"


def _replaced(value: Any, placeholder: Callable[[Media], str]) -> Any:
    if isinstance(value, str):
        return _DATA_URI.sub(lambda uri: placeholder(_from_uri(uri[0])), value) if ";base64," in value else value
    if item := _as_media(value):
        return placeholder(item)
    parts: dict[Any, Any]
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif isinstance(value, Mapping | dspy.Example):
        parts = dict(value.items())
    elif isinstance(value, BaseModel):
        parts = {**vars(value), **(value.model_extra or {})}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    replaced = {key: _replaced(part, placeholder) for key, part in parts.items()}
    if all(replaced[key] is part for key, part in parts.items()):
        return value
    return list(replaced.values()) if isinstance(value, list | tuple) else replaced


def _as_media(value: Any) -> Media | None:
    if isinstance(value, MEDIA):
        return value
    if isinstance(value, PIL.Image.Image):
        return dspy.Image(value)
    if isinstance(value, bytes):
        return dspy.Image(value) if _pixels(value) else dspy.File.from_bytes(value)
    if isinstance(value, dict) and isinstance(value.get("type"), str) and value["type"] in _BLOCK_TYPES:
        block: Any = HumanMessage([value]).content_blocks[0]  # LangChain knows each provider's form.
        if block.get("base64") and block.get("mime_type"):
            return _from_uri(f"data:{block['mime_type']};base64,{block['base64']}")
        if block["type"] == "image" and re.match(r"https?://[^/]", str(block.get("url"))):
            return dspy.Image(block["url"])
    return None


def _from_uri(uri: str) -> Media:
    if uri.startswith("data:image/"):
        return dspy.Image(uri)
    return dspy.Audio(uri) if uri.startswith("data:audio/") else dspy.File(file_data=uri)


def _tokens(item: Media) -> int:
    head, inline, data = uri_of(item).partition(";base64,")
    if not inline:
        return UNKNOWN_TOKENS
    size = len(data) * 3 // 4
    if not isinstance(item, dspy.Image):
        return size // BYTES_A_TOKEN.get(head.removeprefix("data:").partition("/")[0], FILE_BYTES_A_TOKEN)
    pixels = _pixels(base64.b64decode(data[: len(data) // 4 * 4]))
    least, most = IMAGE_TOKENS
    price = min(max(pixels // PIXELS_A_TOKEN, least), most) if pixels else UNKNOWN_TOKENS
    return max(price, size // MOST_BYTES_A_TOKEN)


def _pixels(content: bytes) -> int:
    try:
        return math.prod(PIL.Image.open(io.BytesIO(content)).size)
    except OSError:
        return 0
