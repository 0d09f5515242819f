"""What `fsprof stacks` prints."""
