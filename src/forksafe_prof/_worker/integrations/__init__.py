"""What the runtime knows of other libraries."""
