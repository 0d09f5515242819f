"""What we know of other libraries. `contract` has the hooks, and `table` lists the integrations."""
