"""The Python code of the README and the docs runs, a page at a time."""

import re
from pathlib import Path

import pytest

from hemm_torch.backends import registry as backends
from hemm_torch.kernels.matmul import registry as algorithms
from hemm_torch.nn import registry as layers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.usefixtures("mlflow_store")
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_runs(page, monkeypatch):
    monkeypatch.setattr(algorithms, "_ALGORITHMS", dict(algorithms._ALGORITHMS))
    monkeypatch.setattr(layers, "_REPLACEMENTS", dict(layers._REPLACEMENTS))
    monkeypatch.setattr(backends, "_BACKENDS", dict(backends._BACKENDS))
    if page.stem == "ray":
        pytest.importorskip("ray")
    code = code_of(page)
    assert "assert" in code or "pytest.raises" in code
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


def test_links_lead_to_files():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
