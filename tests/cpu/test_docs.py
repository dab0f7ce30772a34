import inspect
import re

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


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_lead_to_files(page):
    paths = re.findall(r"\]\(([^:#)]+)[#)]", (ROOT / page).read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_architecture_names_files_and_classes_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    files = list(ROOT.glob("fluxlike/**/*.py"))
    source = "".join(file.read_text() for file in files)
    paths, classes = re.findall(r"`([\w/]+\.py)`", page), re.findall(r"`([A-Z][a-z]\w+)`", page)
    assert [path for path in paths if not any(file.match(path) for file in files)] == []
    assert [name for name in classes if not re.search(rf"class {name}\b", source)] == []
