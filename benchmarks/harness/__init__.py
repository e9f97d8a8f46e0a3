"""Infrastructure for all suites: workloads, hosts, processes, timing and reports."""
