"""A pytest plugin: tests skip where an external tool is missing, and --no-skips turns a skip into a failure."""

import shutil

import pytest


def skip_unless_installed(*tools):
    """Return a mark that skips the test unless these programs are on the PATH."""
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"not on the PATH: {', '.join(missing)}")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each skipped test, unless it is marked cuda")


def _fail_if_skipped(node, report):
    allowed = hasattr(report, "wasxfail") or node.get_closest_marker("cuda")
    if report.skipped and node.config.getoption("no_skips") and not allowed:
        report.outcome, report.longrepr = "failed", f"{report.longrepr[-1]} (not allowed with --no-skips)"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped(collector, (yield))
