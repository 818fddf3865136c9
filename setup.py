"""The package map: `envs/` and `experiments/` install inside `meta_rl`, the one top-level name."""

from setuptools import find_packages, setup

LINKED = "meta_rl.envs", "meta_rl.envs.meta_world", "meta_rl.experiments"

setup(
    packages=sorted({*find_packages(include=["meta_rl*"]), *LINKED}),
    package_dir={"meta_rl.envs": "envs", "meta_rl.experiments": "experiments"},
    package_data={"meta_rl": ["py.typed", "__init__.pyi"], "meta_rl.envs": ["*.xml"]},
)
