"""PyTorch: roles, steps, hand-offs and operators. It uses the program's torch, and never imports it."""
