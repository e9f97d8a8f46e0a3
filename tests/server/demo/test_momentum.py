"""The claims of docs/momentum.md, checked against a server."""

import contextlib
import re
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.image import imread

import optstep
from tests.support.cli import get_error_line, get_output, invoke
from tests.support.documents import ROOT, find_snippet, read_page

KAPPAS = (10, 100, 1000)
LR, GAMMA = 0.03, 0.8


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The step counts and exponents that the demo prints, by method, and the path of its plot."""
    image_path = tmp_path_factory.mktemp("demo") / "plot.png"
    rows = re.findall(r"^(\D+?) +([\d, ]+?) +κ\^([\d.]+)", get_output(invoke("demo", "--plot", image_path)), re.M)
    counts = {name.strip(): [int(n.replace(",", "")) for n in numbers.split()] for name, numbers, _ in rows}
    return counts, {name.strip(): float(exponent) for name, _, exponent in rows}, image_path


@pytest.mark.slow
def test_demo_step_counts_match_known_values(demo):
    assert demo[0]["plain descent"] == [69, 691, 6908]
    assert demo[0]["heavy ball"] == [27, 93, 315]


@pytest.mark.slow
def test_demo_nesterov_step_counts_match_textbook_form(demo):
    def count_steps(kappa):
        lr, momentum = 4 / (3 * kappa + 1), 1 - 4 / (np.sqrt(3 * kappa + 1) + 2)
        x = lookahead = np.ones(2)
        count = 0
        while np.linalg.norm(lookahead) > 1e-6 * np.sqrt(2):
            x, previous = lookahead - lr * lookahead * (1, kappa), x
            lookahead, count = x + momentum * (x - previous), count + 1
        return count

    assert demo[0]["Nesterov"] == [count_steps(kappa) for kappa in KAPPAS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "expected_exponent"), [("plain descent", 1), ("heavy ball", 0.5), ("Nesterov", 0.5)]
)
def test_demo_step_counts_scale_with_expected_power_of_kappa(demo, method, expected_exponent):
    counts, printed = demo[0][method], demo[1][method]
    slope = np.log10(counts[2] / counts[0]) / 2
    assert slope == pytest.approx(expected_exponent, abs=0.05)
    assert printed == pytest.approx(slope, abs=0.005)
    assert f"| {counts[0]} | {counts[1]} | {counts[2]:,} | κ^{printed:.2f} |" in read_page("docs/momentum.md")


@pytest.mark.slow
def test_demo_plot_contains_each_method(demo):
    pixels = np.round(imread(demo[2])[..., :3] * 255)
    for color in ((0xD5, 0x5E, 0x00), (0x00, 0x72, 0xB2), (0x00, 0x9E, 0x73)):
        assert (pixels == color).all(axis=-1).sum() > 500


def test_demo_invalid_plot_option_prints_one_error_line(monkeypatch, tmp_path):
    assert ".png" in get_error_line(invoke("demo", "--plot", tmp_path / "plot.txt"))
    assert re.search(
        "no such (folder|directory)", get_error_line(invoke("demo", "--plot", tmp_path / "absent" / "plot.png"))
    )
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in get_error_line(invoke("demo", "--plot", tmp_path / "plot.png"))


def test_momentum_velocity_equals_exponentially_weighted_gradient_sum(client, session_id):
    gradients = np.random.default_rng(0).normal(size=(30, 4))
    for t, gradient in enumerate(gradients):
        _, velocity = client.momentum_step(np.zeros(4), gradient, lr=LR, momentum=GAMMA, session_id=session_id)
        np.testing.assert_allclose(velocity, LR * GAMMA ** np.arange(t, -1, -1) @ gradients[: t + 1], atol=1e-14)


def test_momentum_update_matches_particle_with_friction_one_minus_gamma(client, session_id):
    path = [np.array([2.0, -1.0])] * 2  # At rest.
    session = client.create_session(session_id, path[0], optstep.Momentum(LR, momentum=GAMMA))
    for _ in range(40):
        path.append(session.step(np.sin(path[-1])))  # A non-quadratic objective.
    path = np.array(path)
    force, velocity = -LR * np.sin(path[1:-1]), np.diff(path, axis=0)[:-1]
    np.testing.assert_allclose(np.diff(path, 2, axis=0), force - (1 - GAMMA) * velocity, atol=1e-14)


def test_momentum_zero_gradient_converges_to_geometric_sum(client):
    position, velocity = 0.0, 1.0
    for _ in range(150):
        position, velocity = client.momentum_step(position, 0.0, velocity, momentum=GAMMA)
    assert position == pytest.approx(-GAMMA / (1 - GAMMA))


def test_momentum_documented_example_prints_documented_step_count(client, monkeypatch, capsys):
    monkeypatch.setattr(optstep, "local", lambda: contextlib.nullcontext(client))
    snippet = find_snippet("docs/momentum.md", "import optstep")
    try:
        exec(snippet, {})
    finally:
        client.delete_session(re.search(r'create_session\("(\w+)"', snippet)[1], missing_ok=True)
    assert capsys.readouterr().out == "93\n"


def run_digits_example(*flags):
    """Return the step count, the server's and the NumPy loop's accuracy, and the maximum weight difference."""
    command = [sys.executable, ROOT / "examples/digits.py", *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(number.replace(",", "")) for number in re.findall(r": (\d[\d.,e+-]*)", output)]


@pytest.mark.slow
def test_digits_example_reaches_95_percent_and_matches_numpy_loop():
    steps, accuracy, _, difference = run_digits_example()
    assert (steps, difference) == (1260, 0)
    assert accuracy >= 95


@pytest.mark.slow
def test_digits_example_bfloat16_accuracy_within_one_point():
    _, accuracy, local_accuracy, difference = run_digits_example("--bfloat16")
    assert abs(accuracy - local_accuracy) <= 1
    assert difference > 0
