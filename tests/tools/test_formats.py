import base64
import csv
import html.parser
import json
import re
from xml.etree import ElementTree

import pytest

from fxfuse.tools.compare import baseline, formats, tables
from tests.tools.sample import sample

HOSTILE = '=1+1|<script>alert("x")</script>\n# [a](http://b) *c* _d_ `e` $\\frac$ \x1b[31m 模型 &amp;'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def saved(comparison, path):
    comparison.save(path)
    return path.read_bytes().decode()


def test_the_text_has_gpu_time_bandwidth_and_kernels_and_no_speedup_for_a_wrong_arm():
    text = str(sample("mine"))
    assert re.search(r"mine +correct +1 ms \(.*\) +2\.00x \(", text)
    assert re.search(r"mine +500 us .* 2 +2 TB/s, 67% of copy", text) and "mine: GPU time by kernel" in text
    assert re.search(r"wrong +WRONG +1 us \([^x]*\n", text)
    assert "\x1b" not in str(sample(HOSTILE))


def test_the_page_is_one_file_in_which_text_stays_text(tmp_path):
    plain, page = (Page(saved(sample(text), tmp_path / "r.html")) for text in ("text", HOSTILE))
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in plain.tags]
    assert HOSTILE in page.text
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")
    ]
    assert len(links) == 5 and all(link.startswith("data:image/svg+xml;base64,") for link in links)
    charts = [
        "".join(ElementTree.fromstring(base64.b64decode(link.split(",")[1])).itertext()) for link in links
    ]
    assert all("=1+1|<script>" in chart for chart in charts)
    assert "2.00x" in charts[0] and "WRONG" in charts[0] and "at most 1.2 kB live" in charts[-1]
    assert "script" not in [tag for tag, _ in Page(sample(HOSTILE)._repr_html_()).tags]


def test_text_stays_text_in_markdown(tmp_path):
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    plain, page = (
        Page(markdown.render(saved(sample(text), tmp_path / "r.md"))) for text in ("text", HOSTILE)
    )
    assert page.tags == plain.tags and ("table", {}) in page.tags
    assert tables.printable(HOSTILE) in page.text


@pytest.mark.parametrize("label", [HOSTILE, "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_text_stays_text_in_a_spreadsheet(label, tmp_path):
    sample(label).save(tmp_path / "r.CSV")
    with open(tmp_path / "r.CSV", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows[1]["label"] == rows[2]["error"] == "'" + label
    assert [row["speedup"] for row in rows] == ["1.0", "2.0", "", ""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_has_a_version_and_the_samples_and_reads_back(encoding, tmp_path):
    path, comparison = tmp_path / "r.json", sample(HOSTILE)
    text = saved(comparison, path)
    data = json.loads(text)
    assert data["format"] == 1 and data["arms"][1]["samples"] == comparison[HOSTILE].samples
    path.write_text(text, encoding, newline="\r\n")
    assert formats.load(path) == comparison


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda text: text[:99], "line"),
        (lambda text: "[]", "not a JSON report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"setup"', '"x"'), "no 'setup'"),
        (lambda text: text.replace('"samples": []', '"samples": ["x"]'), "expected float"),
    ],
)
def test_a_bad_json_report_is_refused(edit, said, tmp_path):
    (tmp_path / "r.json").write_text(edit(formats.to_json(sample())))
    with pytest.raises(ValueError, match=said):
        formats.load(tmp_path / "r.json")


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.html, \.json"):
        sample().save(tmp_path / "r.txt")
    assert not list(tmp_path.iterdir())


def test_a_regression_is_what_noise_and_the_machines_load_do_not_explain():
    worse = lambda **changes: " / ".join(baseline.regressions(sample(), sample(**changes)))
    assert worse() == worse(seconds=1.05e-3) == worse(seconds=0.5e-3, launches=1) == ""
    assert "text takes 1.5 ms of wall time, up from 1 ms" in worse(seconds=1.5e-3)
    assert "wall" not in worse(seconds=1.5e-3, eager=3e-3)
    assert "wall" in worse(seconds=5e-3, eager=10e-3)
    assert worse(launches=3) == "text plans 3 launches, up from 2"
    broken = sample()
    broken["text"].error = "gone"
    assert baseline.regressions(sample(), broken) == ["text was correct, and now is not"]
    with pytest.raises(ValueError, match="inputs"):
        baseline.regressions(sample(), sample("other"))


def test_a_missing_cxx_compiler_is_explained():
    report = sample()
    report["failed"].error = "InvalidCxxCompiler: No working C++ compiler found in config.cpp.cxx"
    assert "Inductor needs a C++ compiler and found none" in str(report)
