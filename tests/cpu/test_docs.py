import inspect

import pytest

import fluxlike as fl
from tests import documents
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:there is no GPU")


@pytest.mark.parametrize(
    "page", [p for p in documents.PAGES if p not in documents.HEAVY_PAGES and documents.blocks(p)]
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents.run_page(page)


@pytest.mark.parametrize("shown", ["loss 0.60", "lost 0.50", "loss 0.50 0.50"])
def test_a_page_that_shows_another_output_fails(shown, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nprint('loss 0.50')\n```\n\n```output\n{shown}\n```\n")
    with pytest.raises(AssertionError, match=r"loss 0\.50"):
        documents.run_page(page)


@pytest.mark.parametrize(
    "module",
    [m for m in documents.MODULES if m not in documents.HEAVY_MODULES and documents.examples(m)],
)
def test_docstring_examples_give_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert documents.failures(module) == []


def test_every_public_name_is_in_the_reference_with_an_example():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert [name for name in fl.__all__ if f".{name}\n" not in reference] == []
    plain = {name for name in fl.__all__ if ">>>" not in inspect.getdoc(getattr(fl, name))}
    assert plain == {
        "CheckpointError",
        "DeviceError",
        "ShapeError",
        "TrainingError",
        "cpu",
        "gpu",
        "onehot",
    }
