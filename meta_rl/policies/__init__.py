"""Networks, distributions and normalisers, and the policy that is made of them."""

from meta_rl.support.moved import released_names

__getattr__ = released_names(__name__)
