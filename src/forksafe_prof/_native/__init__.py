"""The C extension: what Python cannot do, or cannot do fast. `core.pyi` describes it."""
