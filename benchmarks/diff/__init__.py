"""Whether `fsprof diff` names a planted change, and finds none where there is none."""
