"""The wire format, shared with the server."""
