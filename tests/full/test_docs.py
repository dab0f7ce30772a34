import pytest

from tests import documents

pytestmark = pytest.mark.filterwarnings("ignore:there is no GPU")


@pytest.mark.parametrize("page", documents.HEAVY_PAGES)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents.run_page(page)


@pytest.mark.parametrize("module", [m for m in documents.HEAVY_MODULES if documents.examples(m)])
def test_docstring_examples_give_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert documents.failures(module) == []
