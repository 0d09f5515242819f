"""All that involves Dynolog or PyTorch's Kineto. docs/dynolog.md describes each part.

Nothing else in `_control` imports this. `fsprof trace` and `fsprof daemon` load it only when it is asked for.
"""
