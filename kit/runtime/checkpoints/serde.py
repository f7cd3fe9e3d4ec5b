"""The serializer that the kit's savers use."""

from typing import Any

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from kit.runtime.checkpoints.decoding import decode
from kit.runtime.checkpoints.encoding import encode
from kit.runtime.checkpoints.errors import StorageError


class Serializer(JsonPlusSerializer):
    def __init__(self) -> None:
        # `decode` applies its own rule, so LangGraph's strict mode has no allowlist to add.
        super().__init__(allowed_msgpack_modules=True)

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        if obj is None or isinstance(obj, bytes | bytearray):
            return super().dumps_typed(obj)
        return "msgpack", encode(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, content = data
        if kind == "msgpack":
            return decode(content)
        if kind in ("null", "bytes", "bytearray"):
            return super().loads_typed(data)
        raise StorageError(
            f"A value is stored as {kind!r}, which the kit does not read. Open it with the saver that wrote it."
        )
