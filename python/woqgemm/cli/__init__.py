"""The `woqgemm` command: each module here but `main` is one subcommand."""
