"""A result that is some findings, a table and some facts: as text, as a page, and as a folder."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from snapsde.results import folders, report


class Table(ABC):
    title: ClassVar[str]
    file: ClassVar[str]
    format: ClassVar[int] = 1

    @property
    @abstractmethod
    def verdicts(self) -> list[str]:
        """What a reader must know first."""

    @property
    @abstractmethod
    def rows(self) -> list[list[str]]:
        """The headings first."""

    @property
    @abstractmethod
    def facts(self) -> list[str]:
        """How to read them."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """For its file."""

    def __repr__(self) -> str:
        return report.text(self.verdicts, [report.aligned(self.rows)], self.facts)

    def _repr_html_(self, template: str = "fit.html") -> str:
        shown = {"title": self.title, "verdicts": self.verdicts, "table": self.rows, "facts": self.facts}
        return report.templates().get_template(template).render(shown, figures=report.figures(self))

    def save(self, folder: str | Path) -> None:
        """Writes its JSON file, and report.html."""
        text = json.dumps(
            {"format": self.format, **self.record(), "warnings": self.verdicts}, indent=2, allow_nan=False
        )
        files = {self.file: f"{text}\n".encode(), folders.REPORT: self._repr_html_("page.html").encode()}
        folders.write(Path(folder).expanduser(), files)
