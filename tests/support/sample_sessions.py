"""A session with every rule, dtype and edge-case shape, and steps that update all of its tensors."""

import numpy as np
from ml_dtypes import bfloat16

import optstep
from tests.support.oracle import RULES, generate_gradient

SHAPE = (5, 2)
NARROW_DTYPES = {"float16": np.float16, "bfloat16": bfloat16, "float32": np.float32}


def create_sample_session(client, session_id, **options):
    random = np.random.default_rng(0)
    params = {kind: random.normal(size=SHAPE) for kind in RULES}
    params |= {name: random.normal(size=SHAPE).astype(dtype) for name, dtype in NARROW_DTYPES.items()}
    params |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3), np.float32), "count": np.array(7)}
    params |= {"mask": np.array([True, False]), "constant": np.array([-np.inf, np.nan], np.float32)}
    groups = [optstep.Group([kind], rule) for kind, rule in RULES.items()]
    groups += [optstep.Group(["constant"], None), optstep.Group(None, optstep.Adam(0.001))]
    return client.create_session(session_id, params, groups, clip_norm=20.0, **options)


def step_sample_session(session, *seeds):
    for seed in seeds:
        random = np.random.default_rng([1, seed])
        grads = {kind: generate_gradient(random, kind, SHAPE) for kind in RULES if random.random() < 0.9}
        grads |= {name: generate_gradient(random, "adam", SHAPE) for name in NARROW_DTYPES}
        grads |= {"scalar": random.normal(), "empty": np.zeros((0, 3))}
        session.push(grads, lr=0.01 * (1 + seed // 3), weight=1 + seed % 2, stored={"count": np.array(seed)})
