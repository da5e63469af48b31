"""MkDocs hooks. They make the home page from the README, and the reference from the commands' help and docstrings."""

import re
from pathlib import Path

import griffe
import typer
from mkdocs.structure.files import File

import snapsde
from snapsde_cli.main import app

DOCS = Path(__file__).parent
FIRST = ("read", "SDE", "fit", "Fit", "load", "FateMap", "validate", "Validation", "compare", "Comparison", "design")
MEMBERS = {
    "Fit": """params stderr intervals inclusion converged p_value tracks summary latex save drift drift_stderr diffusion
        potential growth growth_stderr pair_force predict bands sample observe simulate push fixed_points limit_cycles
        barriers jacobian fates fate_map influence perturb shift annotate under among""",
    "SDE": "parametric",
    "FateMap": "probabilities low high stderr commitment ancestors shares drivers table save",
    "Comparison": "best models differences save",
    "Design": "best plans now never save",
    "Method": "suited",
    "Term": "names interacts bind start text",
    "Observation": "names observe start",
    "Loss": "data __call__ batches adapt state restore",
    "Particles": "x log_weight weight moved weighted",
}
"""For a class whose other members are only for snapsde's own use."""


class Docstrings(griffe.Extension):
    """Shows a doctest as code, and the path of a page as a link."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.MULTILINE)
            obj.docstring.value = re.sub(r"docs/([\w-]+)\.md", lambda path: f"[{title(path[1])}]({path[1]}.md)", text)


def title(page):
    return (DOCS / f"{page}.md").read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def helps(command, name, parent=None):
    """The name and the help of each command under this one."""
    context = command.context_class(command, parent, name, terminal_width=90)
    if not hasattr(command, "commands"):
        yield context.command_path, command.get_help(context)
    for child_name, child in getattr(command, "commands", {}).items():
        yield from helps(child, child_name, context)


def commands():
    parts = ["# Command reference", "This page has the text that each command prints with `--help`."]
    seen = {}
    for name, text in sorted(helps(typer.main.get_command(app), "snapsde"), key=lambda each: each[0] != "snapsde fit"):
        head, _, options = text.partition("\nOptions:")
        first = seen.setdefault(options, name)
        shared = first != name and len(options.splitlines()) > 10
        parts += [f"## {name}", f"```text\n{(head if shared else text).strip()}\n```"]
        parts += [f"It has the options of [`{first}`](#{first.replace(' ', '-')})."] * shared
    return "\n\n".join(parts)


def python():
    """The package imports its names lazily, so mkdocstrings finds them in its TYPE_CHECKING block."""
    parts = []
    for name in dict.fromkeys([*FIRST, *snapsde.__all__]):
        members = f"\n    options:\n      members: {MEMBERS[name].split()}" if name in MEMBERS else ""
        parts.append(f"::: snapsde.{name}{members}")
    return "\n\n".join([*parts, "::: snapsde_sweeps.run"])


def on_files(files, config):
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    home = re.sub(r"\]\((?!\w+:|#)", "](../", readme).replace("](../docs/", "](")
    for name, content in {"index.md": home, "commands.md": commands()}.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """A link to a file of the repository that is outside the site becomes its path. A broken one stays, and fails."""

    def unlinked(link):
        return f"{link[1]} (`{link[2]}`)" if (DOCS.parent / link[2]).exists() else link[0]

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)]+)\)", unlinked, markdown).replace("<!-- python reference -->", python())
