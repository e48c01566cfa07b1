"""The manual's links lead somewhere, and its index has every page."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
INDEX = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in [INDEX, *PAGES]
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_index_has_every_page():
    index = INDEX.read_text().partition("## The manual")[2]
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in index] == []


def test_the_manual_lists_every_live_key():
    keys = json.loads((ROOT / "config/leasehold.schema.json").read_text())["x-live-keys"]
    table = re.findall(r"^\| `log\.level`.*", prose(ROOT / "docs/config.md"), flags=re.MULTILINE)[0]
    assert set(re.findall("`(.*?)`", table)) == {key.removeprefix("jobs.*.") for key in keys}
