"""PyTorch: roles, steps, hand-offs and operators. It uses the host's torch, and never imports it."""
