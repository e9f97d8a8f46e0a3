"""Atomic commit across the shards of a session. shard.proto describes the protocol."""
