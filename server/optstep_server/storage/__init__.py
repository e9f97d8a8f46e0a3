"""Sessions on disk: a manifest, the snapshots that it lists, and a journal of the changes since."""
