"""Small modules that every other part uses. Workers load them, so they keep to the standard library."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
