import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
PAGES = "".join((DOCS / page).read_text(encoding="utf-8") for page in ("library.md", "latency.md"))
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES, re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_library_examples(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in example
    exec(example, {})
