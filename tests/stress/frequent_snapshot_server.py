"""`optstep`, with a snapshot after every few records, and incremental snapshots even of small sessions."""

import functools

from optstep_server import server
from optstep_server.cli import main
from optstep_server.sessions.snapshot_policy import SnapshotPolicy

FREQUENT_SNAPSHOTS = SnapshotPolicy(max_replay_seconds=1e-3, min_incremental_bytes=0, max_incremental_fraction=2)

if __name__ == "__main__":
    server.ServerContext = functools.partial(server.ServerContext, snapshot_policy=FREQUENT_SNAPSHOTS)
    main()
