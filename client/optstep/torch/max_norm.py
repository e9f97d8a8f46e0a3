"""Sharing the edits that `nn.Embedding(max_norm=...)` makes to its weight in `forward`."""

import numpy as np
import torch

from optstep.tensors.layout import Array
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.torch.tensor_conversion import to_array, to_tensor
from optstep.torch.tracked_model import Embedding


def _renormalize(module: Embedding, table: Array, indices: Array) -> Array:
    rows = to_tensor(table[indices])
    torch.embedding_renorm_(rows, torch.arange(len(rows)), module.max_norm, module.norm_type)  # type: ignore[arg-type]
    return to_array(rows)


def _find_renormalized_rows(module: Embedding, current: Array, baseline: Array) -> Array | None:
    """Return the rows that `forward` has scaled down since `baseline`, or None if there is any other edit."""
    indices = np.flatnonzero((current != baseline).any(axis=1))
    current_rows, expected_rows = (to_tensor(_renormalize(module, table, indices)) for table in (current, baseline))
    tolerance = max(4 * torch.finfo(current_rows.dtype).eps, 1e-6)
    if not torch.allclose(current_rows, expected_rows, rtol=tolerance, atol=0):
        return None
    magnitudes = [np.abs(table[indices].astype(np.float64)).sum(axis=1) for table in (current, baseline)]
    return indices[magnitudes[0] < magnitudes[1]]


def share_renormalized_rows(synchronizer: ModelSynchronizer, names: list[str]) -> list[str]:
    """Renormalize the same rows in a shared session, and return the `names` that have been edited in any other way."""
    model, session = synchronizer.model, synchronizer.session
    rows_by_name = {}
    for name in names:
        module, tracked = model.max_norm_embeddings.get(name), model.tensors[name]
        if module and tracked.baseline is not None:
            rows_by_name[name] = _find_renormalized_rows(module, tracked.read(), tracked.baseline)
    if edited := [name for name in names if rows_by_name.get(name) is None]:
        return edited
    while True:
        tables, version = session.pull(names), synchronizer.last_outcome.version
        for name, table in tables.items():
            indices = rows_by_name[name]
            assert indices is not None
            table[indices] = _renormalize(model.max_norm_embeddings[name], table, indices)
        steps = synchronizer.last_outcome.steps
        if synchronizer.try_assign(tables, expected_version=version, keep_pushes=True):
            if version == synchronizer.version:
                synchronizer.version = synchronizer.last_outcome.version
            break
        # If other workers keep stepping, retrying may never succeed. Each forward pass renormalizes its rows anyway.
        if session.info().steps != steps:
            break
    model.record_baselines(model.read(names))
    return []
