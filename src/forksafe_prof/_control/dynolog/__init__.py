"""Dynolog's and Kineto's protocols, as the daemon speaks them. docs/dynolog.md describes each part."""
