"""The manual's links lead to files and headings that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """GitHub makes an anchor from a heading by dropping its punctuation and joining its words with hyphens."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, anchor in found]


def test_every_link_has_its_target():
    broken = [
        f"{page.name} -> {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    reached = {target.name for target, _ in links(index)} | {index.name}
    assert {page.name for page in (ROOT / "docs").glob("*.md")} <= reached
