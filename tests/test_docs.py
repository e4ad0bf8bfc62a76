"""The manual: its generated pages are current, and its links lead somewhere."""

import re
import runpy
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from partywall.config.server import ServerConfig

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
]


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    stale = [file.name for file, text in pages.items() if file.read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`"


def test_every_setting_has_a_description():
    schema = ServerConfig.model_json_schema()
    assert not [
        f"{section['title']}.{key}"
        for section in (schema, *schema["$defs"].values())
        for key, field in section.get("properties", {}).items()
        if not field.get("description")
    ]


def test_every_relative_link_resolves():
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
        if not resolves(page, link)
    ]
    assert not broken, "\n".join(broken)


def resolves(page: Path, link: str) -> bool:
    url = urlsplit(link)
    if url.scheme:
        return True
    target = (page.parent / url.path).resolve() if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


@cache
def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings. A repeated one gets -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    slugs = Counter(re.sub(r"\]\(.*?\)|[^\w -]", "", each).lower().replace(" ", "-") for each in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}
