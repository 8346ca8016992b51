"""The code in a page of the manual."""

import re


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def save_files(page, folder):
    """A block that starts with a file's name, as a comment, is that file."""
    for block in blocks(page, "python") + blocks(page, "toml"):
        if name := re.match(r"# (\w+\.(py|toml))\n", block):
            (folder / name[1]).write_text(block)
