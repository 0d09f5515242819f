"""Chrome trace JSON, in Kineto's layout."""
