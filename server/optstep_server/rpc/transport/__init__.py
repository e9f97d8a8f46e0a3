"""How tensors reach a handler: unary calls, streams and shared memory, with flow control."""
