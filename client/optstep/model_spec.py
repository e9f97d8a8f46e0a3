"""How a session's tensors differ from those of the model that they came from."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from optstep.errors import InvalidArgument


@dataclass(frozen=True)
class ModelSpec:
    """The content of `Settings.model_spec`. Importers and adapters write it, and a weights-only export reads it.

    Attributes:
        dtypes: The model's dtype, by its torch name, of each tensor that the session stores as another dtype with the
            same bytes. A complex tensor is stored with a last axis of (real, imaginary), and any other as unsigned
            integers of the same width.
        unused: Session tensors that the model does not have, such as an obsolete mask in an imported file.
        local: Model tensors that the session does not have, because they have no dense form.
        imported: True if the groups were chosen on import, until an adapter replaces them with its model's.
        moved_keys: The model's current key for each tensor that has moved since it was named, as pruning moves it.
    """

    dtypes: Mapping[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    local: tuple[str, ...] = ()
    imported: bool = False
    moved_keys: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        """Return an empty string if all attributes have their defaults."""
        values = {name: value for name, value in asdict(self).items() if value}
        return json.dumps(values, separators=(",", ":"), sort_keys=True) if values else ""

    @classmethod
    def from_json(cls, text: str) -> ModelSpec:
        try:
            values = json.loads(text or "{}")
            return cls(
                dict(values.get("dtypes", {})),
                tuple(values.get("unused", ())),
                tuple(values.get("local", ())),
                bool(values.get("imported")),
                dict(values.get("moved_keys", {})),
            )
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidArgument(f"the session's model_spec is not valid: {error}") from None
