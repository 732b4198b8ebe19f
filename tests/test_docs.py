"""Every `python` block in the docs runs."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
EXAMPLES = {
    page.name: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for page, text in PAGES.items()
}


@pytest.mark.parametrize("page", sorted(name for name, blocks in EXAMPLES.items() if blocks))
def test_the_examples_run(page, tmp_path, monkeypatch, interpreter):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLES[page]), encoding="utf-8")
    assert runpy.run_path(str(script), run_name="__main__")


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / link
        for page, text in PAGES.items()
        for link in re.findall(r"\]\(([^):# ]+)[^): ]*\)", text)
    ]
    assert links and not [link for link in links if not link.exists()]
