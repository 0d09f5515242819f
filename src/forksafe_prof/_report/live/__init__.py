"""From the stacks of a running job to what they say: where each rank stands, and which threads are idle."""
