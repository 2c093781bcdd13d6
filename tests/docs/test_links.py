"""Every relative link, picture and #anchor in the tracked Markdown files leads somewhere."""

import re
import subprocess
from collections import Counter
from functools import cache
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from harness import ROOT
from markdown_it import MarkdownIt

MARKDOWN = MarkdownIt().enable("table")


class Page(HTMLParser):
    """The addresses that a Markdown file links to, and the anchors that it has on GitHub."""

    def __init__(self, path):
        super().__init__()
        self.addresses, self.anchors = [], set()
        self._heading, self._repeats = None, Counter()
        self.feed(MARKDOWN.render(path.read_text()))

    def handle_starttag(self, tag, attributes):
        self.addresses += [value for name, value in attributes if name in ("href", "src")]
        self.anchors |= {value for name, value in attributes if name in ("id", "name")}
        if re.fullmatch(r"h\d", tag):
            self._heading = ""

    def handle_data(self, data):
        if self._heading is not None:
            self._heading += data

    def handle_endtag(self, tag):
        if re.fullmatch(r"h\d", tag):
            anchor = re.sub(r"[^\w\- ]", "", self._heading.lower()).replace(" ", "-")
            earlier = self._repeats[anchor]
            self.anchors.add(f"{anchor}-{earlier}" if earlier else anchor)
            self._repeats[anchor] += 1
            self._heading = None


read_page = cache(Page)


def broken_links(path):
    broken = []
    for address in read_page(path).addresses:
        url = urlsplit(address)
        if url.scheme or url.netloc:
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        found = target.exists()
        if found and url.fragment and target.suffix == ".md":
            found = unquote(url.fragment) in read_page(target).anchors
        if not found:
            broken.append(address)
    return broken


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_every_link_in_the_tracked_pages_resolves():
    names = subprocess.check_output(["git", "ls-files", "*.md"], cwd=ROOT, text=True).splitlines()
    assert "README.md" in names
    broken = [f"{name}: {address}" for name in names for address in broken_links(ROOT / name)]
    assert not broken, "\n".join(broken)


def test_missing_files_pictures_and_anchors_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# Weights & `Biases`\n## Again\n## Again\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#weights--biases", "other.md#again-1", "#top", "https://example.org/absent.md"]
    bad = ["absent.md", "other.md#again-2", "other.md#comment", "#again"]
    links = " ".join(f"[text]({address})" for address in good + bad)
    (tmp_path / "page.md").write_text(f"# Top\n{links} ![picture](absent.png) `[code](absent.md)`\n")
    assert broken_links(tmp_path / "page.md") == [*bad, "absent.png"]
