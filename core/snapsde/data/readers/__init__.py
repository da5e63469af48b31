"""Snapshots from the files and tables that people have. docs/data.md describes what is read."""

from snapsde.data.readers.assembly import Source, prepared, read, to_table

__all__ = ["Source", "prepared", "read", "to_table"]
