"""The blocking and asyncio drivers, which do all gRPC I/O."""
