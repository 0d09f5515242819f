"""One file for each subcommand of `fsprof`."""
