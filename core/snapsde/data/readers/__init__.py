"""Snapshots from the files and tables that people have. docs/data.md describes what is read."""

from snapsde.data.readers.assembly import Cells, Source, prepared, read, to_table

__all__ = ["Cells", "Source", "prepared", "read", "to_table"]
