"""Playing a policy in many copies of an env."""

from meta_rl.support.moved import released_names

__getattr__ = released_names(__name__)
