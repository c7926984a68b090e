"""Hydra finds sweepers only in the hydra_plugins namespace."""
