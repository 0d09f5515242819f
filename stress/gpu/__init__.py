"""The checks that need a GPU: `python -m stress --gpu`."""
