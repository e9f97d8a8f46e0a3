"""The repository's documentation pages and their code blocks, for tests to run."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_page(path):
    return (ROOT / path).read_text(encoding="utf-8")


def find_snippet(path, containing):
    """Return the only fenced code block of the page that contains the text `containing`."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", read_page(path), re.MULTILINE | re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def make_certificates(directory):
    """Write server.crt, server.key, client.crt and client.key to `directory`."""
    command = find_snippet("docs/operating.md", "openssl req")
    subprocess.run(["sh", "-ec", command], cwd=directory, check=True, capture_output=True)
    return directory
