"""The `fsprof` command: one file for each subcommand."""
