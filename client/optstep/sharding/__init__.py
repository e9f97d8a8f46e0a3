"""Sessions across several servers: each call is routed or scattered to them, and their replies are gathered."""
