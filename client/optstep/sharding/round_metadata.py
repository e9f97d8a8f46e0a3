"""The JSON record of an export's buffered pushes. Only its "weights", which are by tensor, differ between shards."""

import json
from collections.abc import Sequence

from optstep.errors import InvalidArgument
from optstep.sharding.shard_map import ShardMap


def merge_round_metadata(shard_records: Sequence[str]) -> str:
    """Return the record of the whole session, or an empty string if the buffer is empty."""
    if not shard_records[0]:
        return ""
    records = list(map(json.loads, shard_records))
    weights = {name: weight for record in records for name, weight in record["weights"].items()}
    return json.dumps({**records[0], "weights": weights})


def split_round_metadata(text: str, shard_map: ShardMap, shard: int) -> str:
    """Return the part of the record `text` that belongs to `shard`. Shard 0 gets unknown names, and refuses them."""
    if not text:
        return ""
    try:
        record = json.loads(text)
        weights = {
            name: weight
            for name, weight in record["weights"].items()
            if shard_map.has_tensor(shard, name) or (shard == 0 and name not in shard_map.parameters)
        }
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"the record of the open round is not valid: {error!r:.200}") from None
    return json.dumps({**record, "weights": weights})
