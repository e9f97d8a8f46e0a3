import re
import subprocess
import sys

from tests.support.documents import ROOT


def test_ftrl_example_approaches_optimal_loss_with_sparse_weights():
    script = ROOT / "examples/ftrl.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    excess_losses = [
        float(loss) - float(best_loss) for loss, best_loss in re.findall(r"log loss (\S+), best possible (\S+)", output)
    ]
    assert excess_losses[-1] < 0.02 < excess_losses[0]
    nonzero_count, seen_count = map(int, re.search(r"(\d+) of the (\d+) rows", output).groups())
    assert 300 < nonzero_count < seen_count / 20
