"""The manual's Python examples run as they are printed."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(("page", "printed"), [("how-it-works", r"\d{4} px of depth"), ("simulation", r"\d+ \d+ 20 ")])
def test_example_runs(page, printed, capsys):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert re.search(printed, capsys.readouterr().out)
