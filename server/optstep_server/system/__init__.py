"""Operating system facilities: resources, sockets and threads."""
