"""Every link, path, symbol, test name and make target that the documentation cites exists."""

import re

import pytest

from tests.support.documents import ROOT, read_page

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
SOURCE_DIRECTORIES = "benchmarks|client|deploy|docs|examples|proto|server|tests"
# The Kubernetes and container pages tell the reader to create these.
USER_CREATED_PATHS = ("deploy/secrets", "deploy/training")


def read_prose(page):
    return re.sub(r"^```.*?^```", "", read_page(page), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """The anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    relative_path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / relative_path if relative_path else ROOT / page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_page_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(page, link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_page_cited_paths_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{SOURCE_DIRECTORIES})/[\w/.-]*\w", read_page(page))
    assert [path for path in paths if not path.startswith(USER_CREATED_PATHS) and not (ROOT / path).exists()] == []


def test_pages_cited_test_names_exist():
    test_files = list(ROOT.glob("tests/**/test_*.py"))
    names = {path.stem for path in test_files}
    names.update(name for path in test_files for name in re.findall(r"def (test_\w+)", read_page(path)))
    cited_names = {name for page in PAGES for name in re.findall(r"\btest_\w+", read_page(page))}
    assert cited_names - names == set()


def test_pages_cited_make_targets_exist():
    targets = set(re.findall(r"^([a-z-]+):", read_page("Makefile"), re.MULTILINE))
    for page in PAGES:
        commands = "\n".join(re.findall(r"^```sh\n(.*?)^```", read_page(page), re.MULTILINE | re.DOTALL))
        cited_targets = re.findall(r"^make ([a-z-]+)", commands, re.MULTILINE)
        cited_targets += re.findall(r"`make ([a-z-]+)", read_prose(page))
        assert set(cited_targets) - targets == set(), page


def test_readme_page_table_links_every_page():
    linked_pages = set(re.findall(r"\]\((docs/\w+\.md)\)", read_page("README.md").partition("\n## Docs\n")[2]))
    assert linked_pages == {page for page in PAGES if page.startswith("docs/")}


def test_architecture_page_linked_symbols_are_defined_in_linked_module():
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./(\S+\.py)\)", read_page("docs/architecture.md"))
    assert links
    for symbol, path in links:
        defined_names = re.findall(r"(?:class|def) (\w+)", read_page(path))
        assert set(symbol.split(".")) <= set(defined_names), f"{symbol} is not defined in {path}"
