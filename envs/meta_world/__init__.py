"""Meta-World (Yu et al., 2019), on the models and envs of its own package."""

from .family import MetaWorld

__all__ = ["MetaWorld"]
