"""The snippets in the README and docs/ run, and print what their comments say."""

import dataclasses
import re

import pytest

import optstep
from tests.support.documents import find_snippet, read_page

# Pages whose Python snippets run in order, as one program, on servers that they start themselves.
SELF_CONTAINED_PAGES = [
    "README.md",
    "docs/checkpoints.md",
    "docs/guarantees.md",
    "docs/python.md",
    "docs/rules.md",
    "docs/transfers.md",
    "docs/tutorial.md",
    "docs/workers.md",
]


def assert_output_matches_comments(program, capsys):
    expected_lines = re.findall(r"print\(.*  # (.*)", program)
    assert expected_lines
    exec(program, {})
    assert capsys.readouterr().out.splitlines() == expected_lines


@pytest.mark.parametrize("page", SELF_CONTAINED_PAGES)
def test_snippets_run_in_order_print_commented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"^```python\n(.*?)^```", read_page(page), re.MULTILINE | re.DOTALL)
    assert_output_matches_comments("".join(snippets), capsys)


def test_shards_snippet_on_two_servers_prints_commented_output(capsys):
    program = find_snippet("docs/shards.md", "optstep.connect")
    with optstep.local() as first, optstep.local() as second:
        program = program.replace("127.0.0.1:50061", first.address).replace("127.0.0.1:50062", second.address)
        assert_output_matches_comments(program, capsys)


def test_rules_page_for_each_rule_shows_every_default():
    documented_options = dict(re.findall(r"^`(\w+)\((.*?)\)`", read_page("docs/rules.md"), re.MULTILINE))
    for name, rule_class in vars(optstep).items():
        if getattr(rule_class, "__base__", None) is optstep.Rule:
            assert eval(f"dict({documented_options[name]})") == dataclasses.asdict(rule_class())
