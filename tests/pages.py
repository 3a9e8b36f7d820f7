"""The Python blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))


def run_page(page):
    code = code_of(page)
    assert "assert" in code
    exec(code, {})
