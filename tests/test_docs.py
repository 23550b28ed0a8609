"""The manual says what the product does."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])]


def test_the_reference_is_current():
    pages = runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "Run `make reference`."


def anchors(page):
    # The figures are measured seldom, so their template may have a section that they lack.
    if page.name == "performance.md":
        page = ROOT / "benchmarks/performance.md.jinja"
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_tutorial_runs_as_shown(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, content in re.findall(r"Save\sthis\sas\s`(.+?)`.*?```\w+\n(.*?)```", text, re.S):
        (tmp_path / name).write_text(content)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    commands = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", text, re.M)
    assert commands
    for command, shown in commands:
        printed = subprocess.check_output(
            command, shell=True, cwd=tmp_path, env=environment, stderr=subprocess.STDOUT, text=True
        )
        assert printed.endswith(shown)
