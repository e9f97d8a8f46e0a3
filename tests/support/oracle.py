"""The expected values of a session's tensors, from the rules' published equations in float64 NumPy."""

import numpy as np

import optstep

DEFAULT_LR = 0.05
RULES = {
    "momentum": optstep.Momentum(DEFAULT_LR, momentum=0.8, nesterov=True),
    "sgd": optstep.SGD(DEFAULT_LR, momentum=0.9, dampening=0.25),
    "adam": optstep.Adam(DEFAULT_LR, amsgrad=True),
    "adamw": optstep.AdamW(DEFAULT_LR, weight_decay=0.1),
    "sparse_adam": optstep.SparseAdam(DEFAULT_LR),
    "rmsprop": optstep.RMSprop(DEFAULT_LR, momentum=0.5, centered=True),
    "adagrad": optstep.Adagrad(DEFAULT_LR, lr_decay=0.01, initial_accumulator_value=0.1),
    "yogi": optstep.Yogi(DEFAULT_LR),
    "lion": optstep.Lion(DEFAULT_LR),
    "ftrl": optstep.Ftrl(DEFAULT_LR, l1=0.01, l2=0.02, beta=0.5),
    "average": optstep.Average(),
}
# Weight decay and averaging change every row, so those rules refuse sparse gradients.
SPARSE_RULE_NAMES = [kind for kind in RULES if kind not in ("adamw", "average")]


def _compute_weights(kind, w, g, s, t, lr):
    """Return the weights `w` after step number `t` of `RULES[kind]` on gradient `g`, and update the state `s`."""
    if kind in ("adam", "adamw", "sparse_adam"):
        m = s["exp_avg"] = 0.9 * s["exp_avg"] + 0.1 * g
        v = s["exp_avg_sq"] = 0.999 * s["exp_avg_sq"] + 0.001 * g**2
    match kind:
        case "momentum":
            s["velocity"] = 0.8 * s["velocity"] + lr * g
            return w - 0.8 * s["velocity"] - lr * g
        case "sgd":
            s["momentum_buffer"] = 0.9 * s["momentum_buffer"] + (g if t == 1 else 0.75 * g)
            return w - lr * s["momentum_buffer"]
        case "adam":
            s["max_exp_avg_sq"] = np.maximum(s["max_exp_avg_sq"], v)
            return w - lr * m / (1 - 0.9**t) / (np.sqrt(s["max_exp_avg_sq"] / (1 - 0.999**t)) + 1e-8)
        case "adamw":
            return (1 - 0.1 * lr) * w - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        case "sparse_adam":
            return w - lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
        case "rmsprop":
            s["square_avg"], s["grad_avg"] = 0.99 * s["square_avg"] + 0.01 * g**2, 0.99 * s["grad_avg"] + 0.01 * g
            deviation = np.sqrt(s["square_avg"] - s["grad_avg"] ** 2)
            s["momentum_buffer"] = 0.5 * s["momentum_buffer"] + g / (deviation + 1e-8)
            return w - lr * s["momentum_buffer"]
        case "adagrad":
            s["sum"] = s["sum"] + g**2
            return w - lr / (1 + 0.01 * (t - 1)) * g / (np.sqrt(s["sum"]) + 1e-10)
        case "yogi":
            s["exp_avg"] = 0.9 * s["exp_avg"] + 0.1 * g
            s["exp_avg_sq"] = s["exp_avg_sq"] - 0.01 * g**2 * np.sign(s["exp_avg_sq"] - g**2)
            return w - lr * s["exp_avg"] / (np.sqrt(s["exp_avg_sq"]) + 1e-3)
        case "lion":
            direction, s["exp_avg"] = np.sign(0.9 * s["exp_avg"] + 0.1 * g), 0.99 * s["exp_avg"] + 0.01 * g
            return w - lr * direction
        case "ftrl":
            before, s["accumulator"] = np.sqrt(s["accumulator"]), s["accumulator"] + g**2
            z = s["linear"] = s["linear"] + g - (np.sqrt(s["accumulator"]) - before) / lr * w
            return (np.clip(z, -0.01, 0.01) - z) / ((np.sqrt(s["accumulator"]) + 0.5) / lr + 0.04)
        case "average":
            return g


def assert_close(actual, expected, what=""):
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10, err_msg=str(what))


class ReferenceTensor:
    """One tensor under `RULES[kind]`."""

    def __init__(self, kind, weights):
        self.kind, self.weights, self.steps = kind, np.array(weights, np.float64), 0
        initial_values = {"sum": 0.1, "accumulator": 0.1}
        self.state = {slot: np.full(self.weights.shape, initial_values.get(slot, 0.0)) for slot in RULES[kind].slots}

    def step(self, gradient, lr=DEFAULT_LR):
        rows = ...
        if isinstance(gradient, optstep.Rows):
            rows, summed = np.unique(gradient.indices), np.zeros_like(self.weights)
            np.add.at(summed, gradient.indices, gradient.values)
            gradient = summed[rows]
        self.steps += 1
        state = {slot: values[rows].copy() for slot, values in self.state.items()}
        self.weights[rows] = _compute_weights(self.kind, self.weights[rows], gradient, state, self.steps, lr)
        for slot, values in state.items():
            self.state[slot][rows] = values

    def check_reply(self, result):
        if isinstance(result, optstep.Rows):
            assert_close(result.values, self.weights[result.indices], self.kind)
        else:
            assert_close(result, self.weights, self.kind)

    def check(self, name, params, state):
        """Compare with what `Session.checkpoint` returned."""
        assert state["step"][name] == self.steps, name
        assert_close(params[name], self.weights, name)
        for slot, values in self.state.items():
            assert_close(state[slot][name], values, (name, slot))


def generate_gradient(random, kind, shape):
    """Return a dense gradient or, if the rule accepts one, sometimes a sparse gradient that may repeat rows."""
    if kind in SPARSE_RULE_NAMES and random.random() < 0.4:
        return optstep.Rows(random.integers(shape[0], size=3), random.normal(size=(3, *shape[1:])))
    return random.normal(size=shape)


def serialize_session(session):
    """Return a session's parameters, state and step counts as bytes, for bitwise comparison."""
    params, state = session.checkpoint()
    return {
        f"{role}/{name}": (str(np.asarray(value).dtype), np.shape(value), np.asarray(value).tobytes())
        for role, tensors in {"parameter": params, **state}.items()
        for name, value in (tensors if isinstance(tensors, dict) else {"": tensors}).items()
        if value is not None
    }
