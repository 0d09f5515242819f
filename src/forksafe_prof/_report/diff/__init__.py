"""What got slower or faster between two traces. docs/diff.md has the rules."""
