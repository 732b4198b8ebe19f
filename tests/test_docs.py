"""Every `python` block in the docs runs."""

import logging
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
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


def test_links_to_sections_name_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    links = [
        ((page.parent / name).resolve() if name else page, anchor)
        for page, text in PAGES.items()
        for name, anchor in re.findall(r"\]\(([^):# ]*)#([^) ]+)\)", text)
    ]
    assert links and not [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)]


def test_the_architecture_page_shows_the_real_ir(caplog, interpreter):
    scope = {}
    with caplog.at_level(logging.DEBUG, "fxfuse"):
        exec(EXAMPLES["architecture.md"][0], scope)
    (program,), (kernel,) = scope["report"].programs, scope["report"].kernels
    printed = [*caplog.messages, *program.commands, kernel.source]
    shown = re.findall(r"^```text\n(.*?)\n^```", PAGES[ROOT / "docs" / "architecture.md"], re.S | re.M)
    assert len(shown) == 4
    for text in shown:
        assert any(text in str(each) for each in printed), text
