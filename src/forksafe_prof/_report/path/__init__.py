"""The critical path: what the job was waiting for at each moment. docs/design.md gives the method."""
