"""One call to one server, without I/O: its data (`call`), its retries (`retry`) and its messages (`attempt`)."""
