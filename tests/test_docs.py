import re
from pathlib import Path

import pytest

LIBRARY = (Path(__file__).parent.parent / "docs" / "library.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", LIBRARY, re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_library_examples(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in example
    exec(example, {})
