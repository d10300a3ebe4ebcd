"""The README links to every page of the manual, and shows real code."""

import re
import textwrap

from support import ROOT

README = (ROOT / "README.md").read_text()


def test_every_page_of_the_manual_is_linked():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README] == []


def test_its_lines_of_ppo_are_in_the_script_in_that_order():
    shown = textwrap.dedent(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]).splitlines()
    real = (line.strip() for line in (ROOT / "algos" / "ppo.py").read_text().splitlines())
    assert all(line.strip() in real for line in shown if line.strip() != "...")
