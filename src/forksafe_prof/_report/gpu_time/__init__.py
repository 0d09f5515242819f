"""Joins a GPU's work to the operator, span, module and line that launched it."""
