"""Saving a checkpoint, and loading it in each order that a framework may use."""

import io
import itertools

import torch

ORDERS = [
    " ".join(order)
    for order in itertools.permutations(["wrap", "prepare", "model", "optimizer"])
    if order.index("wrap") < order.index("prepare")
]


def save_checkpoint(model, optimizer):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    return file.getvalue()


def resume_worker(wrap, model, make_optimizer, checkpoint, order, after_action=lambda: None):
    weights, state = torch.load(io.BytesIO(checkpoint))
    optimizer = make_optimizer(model.parameters())
    for action in order.split():
        if action == "wrap":
            optimizer = wrap(model, optimizer)
        elif action == "model":
            model.load_state_dict(weights)
        else:
            optimizer.load_state_dict(optimizer.state_dict() if action == "prepare" else state)
        after_action()
    return optimizer
