import ast
import re

from optstep import errors
from tests.support.documents import ROOT

# The client's modules that the server decodes requests with.
DECODER_PATHS = [ROOT / "client/optstep/protocol/codec.py", ROOT / "client/optstep/tensors/layout.py"]


def iter_raised_reasons(path):
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Call(ast.Name(class_name), [_, ast.Constant(str(reason))]) if class_name in vars(errors):
                yield reason


def test_wire_page_error_table_lists_every_raised_reason():
    server_paths = [path for path in (ROOT / "server").rglob("*.py") if path.parent.name != "ray"]
    raised = {reason for path in [*server_paths, *DECODER_PATHS] for reason in iter_raised_reasons(path)}
    table = (ROOT / "docs/wire.md").read_text().partition("\n## Errors\n")[2]
    assert raised - set(re.findall(r"`([A-Z_]+)`", table)) == {"START_FAILED"}  # Raised before the server listens.
