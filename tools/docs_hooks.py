"""What MkDocs needs to build the manual from pages that also read well in the repository."""

import re
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Any, config: Any) -> None:
    """The instruction reference lies outside the manual's folder."""
    for path in sorted((ROOT / "isa").glob("*.md")):
        files.append(File.generated(config, f"isa/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """The site has no copy of the repository's other files, so a link to one becomes its text."""

    def relink(link: re.Match[str]) -> str:
        if not (ROOT / link[2].partition("#")[0]).exists():
            raise PluginError(f"{page.file.src_uri} links to {link[2]}, which the repository lacks.")
        return f"[{link[1]}]({link[2]})" if link[2].startswith("isa/") else link[1]

    return re.sub(r"\[([^][]+)\]\(\.\./([^)]+)\)", relink, markdown)
