"""Small modules that every other part uses. Workers load them, so they keep to the standard library."""
