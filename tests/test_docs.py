import re

import pytest

from fuelcpu import ops
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{at}", marks=[pytest.mark.peers] * ("import torch" in code or "onnx" in code))
    for page in PAGES
    for at, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_each_example_runs_and_checks_itself(code):
    assert "assert " in code
    exec(code, {})


def test_every_op_is_in_the_manual():
    assert set(ops.__all__) <= set(re.findall(r"\w+", (ROOT / "docs/ops.md").read_text("utf-8")))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/-]+\.md)?#?([\w-]*)\)", page.read_text("utf-8")):
        if name != "CHANGELOG.md" and anchor != "LICENSE":  # The wheels' tests run without these two.
            assert anchor in {"", *anchors(page.parent / name if name else page)}, (name, anchor)
