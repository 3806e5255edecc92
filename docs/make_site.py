"""Build the manual as a site: ``python docs/make_site.py [FOLDER]``. A broken link or anchor fails the build.

The pages are plain Markdown with relative links, so that they read well in the repository. Sphinx gets a copy in which
the README is the front page, and each source file that a page links to is a page too.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import main as sphinx_build

ROOT = Path(__file__).resolve().parents[1]
#: The sidebar. Sphinx fails on a page that is missing here.
CONTENTS = {
    "Start": "tutorial comparison",
    "Build a backend": "how-to/judge how-to/cpp-backend how-to/c-library how-to/write-hooks clusters how-to/ci",
    "Use a backend": "how-to/existing-programs how-to/serving how-to/elastic how-to/debugging",
    "Backends": "backends/*",
    "Understand": "failures design status performance",
    "Look up": "reference/index changelog",
    "Contribute": "development stand-in cpp-device",
}
_RENAMED = {ROOT / "README.md": Path("index.md"), ROOT / "CHANGELOG.md": Path("changelog.md")}
_LINK = re.compile(r"\[([^\[\]]*)\]\(([^)#:\s]+)(#[^)]*)?\)")
_LANGUAGES = {".py": "python", ".toml": "toml", ".h": "cpp", ".cpp": "cpp", ".json": "json"}


def build(site: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder, "pages")
        for page in *_RENAMED, *ROOT.glob("docs/**/*.md"):
            _write(stage / _place(page), _with_site_links(page, stage))
        _append(stage / "index.md", "".join(_toctree(names.split(), title) for title, names in CONTENTS.items()))
        listed = re.findall(r"^\| \[.*?\]\(([\w-]+)\.md\)", (stage / "reference/index.md").read_text("utf-8"), re.M)
        _append(stage / "reference/index.md", _toctree(listed, ""))
        options = ["--fail-on-warning", "--quiet", "--conf-dir", str(ROOT / "docs/site"), "-d", f"{folder}/trees"]
        return sphinx_build([*options, str(stage), str(site)])


def _place(path: Path) -> Path:
    """Where a file of the repository is in Sphinx's copy."""
    if path in _RENAMED:
        return _RENAMED[path]
    if path.is_relative_to(ROOT / "docs") and path.suffix != ".py":
        return path.relative_to(ROOT / "docs")
    return Path("source", f"{path.relative_to(ROOT)}.md")


def _with_site_links(page: Path, stage: Path) -> str:
    def convert(link: re.Match[str]) -> str:
        target = (page.parent / link[2]).resolve()
        if not target.is_file():
            sys.exit(f"{page.relative_to(ROOT)} links to {link[2]}, which is no file")
        place = _place(target)
        address = os.path.relpath(stage / place, (stage / _place(page)).parent)
        if place.parts[0] == "source":
            _write(stage / place, _source_page(target))
        elif place.suffix == ".html":  # conf.py has it copied as it is.
            return f'<a href="{address}">{link[1]}</a>'
        elif place.suffix != ".md":
            (stage / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(target, stage / place)
        return f"[{link[1]}]({address}{link[3] or ''})"

    return _LINK.sub(convert, page.read_text("utf-8"))


def _source_page(path: Path) -> str:
    code = f"`````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}`````"
    return f"---\norphan: true\nnosearch: true\n---\n# `{path.name}`\n\n`{path.relative_to(ROOT)}`\n\n{code}\n"


def _toctree(names: list[str], caption: str) -> str:
    options = [":hidden:", ":glob:", *[f":caption: {caption}"] * bool(caption)]
    return "\n".join(["", "```{toctree}", *options, "", *names, "```", ""])


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def _append(path: Path, text: str) -> None:
    _write(path, path.read_text("utf-8") + text)


if __name__ == "__main__":
    if len(sys.argv) == 1:  # Or a page that has been removed would stay.
        shutil.rmtree(ROOT / "build/site", ignore_errors=True)
    sys.exit(build(Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "build/site"))
