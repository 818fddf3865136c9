"""From episodes to the returns and advantages that losses are weighted by."""

from meta_rl.support.moved import released_names

__getattr__ = released_names(__name__)
