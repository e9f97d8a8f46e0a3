"""The systems under test. Each module is imported only in a `ProcessGroup`, so it may import its own framework.

A module defines `connect(config)`, which sets up a client process, and `serve(config)` if it has a server process. Its
`StepRunner` classes are constructed from the result of `connect` and a job.
"""
