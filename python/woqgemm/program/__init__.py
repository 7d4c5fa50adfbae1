"""Records what a module computes, and runs it as a native program. docs/architecture.md explains
the stages: record, lower, check and run.
"""
