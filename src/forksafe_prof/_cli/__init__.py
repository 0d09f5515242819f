"""The `fsprof` command: the group, and the helpers that its commands share."""
