"""Moved to `kit.runtime.records`."""

from kit.runtime.records import Records, records_of

__all__ = ["Records", "records_of"]
