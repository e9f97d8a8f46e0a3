"""Train a small classifier on scikit-learn's digits, with an embedded optstep server taking every step.

The same training then runs as a plain NumPy loop, and the two must end at the same weights. With --bfloat16, the
server's weights are float32 and are sent as bfloat16, and the two must end within one percentage point of accuracy.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import optstep

Tensors = dict[str, np.ndarray]

EPOCHS, BATCH_SIZE, HIDDEN_SIZE = 30, 32, 64
RULE = optstep.Momentum(lr=0.05, momentum=0.9)


def create_initial_weights() -> Tensors:
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(0, (2 / 64) ** 0.5, (64, HIDDEN_SIZE)),
        "b1": np.zeros(HIDDEN_SIZE),
        "w2": rng.normal(0, (1 / HIDDEN_SIZE) ** 0.5, (HIDDEN_SIZE, 10)),
        "b2": np.zeros(10),
    }


def cast_tensors(tensors: Tensors, dtype: type) -> Tensors:
    return {name: tensor.astype(dtype) for name, tensor in tensors.items()}


def forward(params: Tensors, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(images @ params["w1"] + params["b1"], 0)
    return hidden, hidden @ params["w2"] + params["b2"]


def compute_gradients(params: Tensors, images: np.ndarray, labels: np.ndarray) -> Tensors:
    """Return the gradients of the mean cross-entropy loss."""
    hidden, logits = forward(params, images)
    exp_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = (exp_logits / exp_logits.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    hidden_error = error @ params["w2"].T * (hidden > 0)
    return {"w1": images.T @ hidden_error, "b1": hidden_error.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}


def train(step: Callable[[Tensors], Tensors], images: np.ndarray, labels: np.ndarray, epochs: Iterable[int]) -> Tensors:
    """`step` takes gradients, and returns the new weights."""
    params = create_initial_weights()
    for epoch in epochs:
        order = np.random.default_rng(epoch).permutation(len(labels))
        for batch in np.array_split(order, len(labels) // BATCH_SIZE):
            params = step(compute_gradients(params, images[batch], labels[batch]))
    return params


def create_numpy_step() -> Callable[[Tensors], Tensors]:
    """Return a NumPy reference implementation of the server's momentum step."""
    params = create_initial_weights()
    velocity = {name: np.zeros_like(value) for name, value in params.items()}

    def step(grads: Tensors) -> Tensors:
        for name, gradient in grads.items():
            velocity[name] = RULE.momentum * velocity[name] + RULE.lr * gradient
            params[name] = params[name] - velocity[name]
        return params

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bfloat16", action="store_true", help="send gradients and weights as bfloat16")
    wire_dtype, dtype = ("bfloat16", np.float32) if parser.parse_args().bfloat16 else (None, np.float64)
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(pixels / 16, digits, stratify=digits, random_state=0)

    print("Starting an embedded server (a first start compiles its kernels)", flush=True)
    with optstep.local() as client:
        session = client.create_session("digits", cast_tensors(create_initial_weights(), dtype), RULE)
        step = partial(session.step, upload=wire_dtype, download=wire_dtype)
        remote_params = train(
            lambda grads: step(cast_tensors(grads, dtype)), images, labels, track(range(EPOCHS), "Training")
        )
    local_params = train(create_numpy_step(), images, labels, range(EPOCHS))

    accuracy, local_accuracy = (
        np.mean(forward(params, test_images)[1].argmax(axis=1) == test_labels)
        for params in (remote_params, local_params)
    )
    difference = max(np.abs(remote_params[name] - local_params[name]).max() for name in local_params)
    print(f"Steps taken by the server: {session.version:,}")
    print(f"Accuracy on {len(test_labels)} held-out digits: {accuracy:.1%} (the NumPy loop: {local_accuracy:.1%})")
    print(f"Largest difference from the NumPy loop's weights: {difference:g}")
    if accuracy < 0.95 or (abs(accuracy - local_accuracy) > 0.01 if wire_dtype else difference > 1e-9):
        sys.exit("The training did not reach 95%, or did not match the NumPy loop.")


if __name__ == "__main__":
    main()
