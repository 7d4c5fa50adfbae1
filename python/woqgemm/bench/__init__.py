"""The harness behind `woqgemm bench`. It is no public API: the command and its JSON are."""
