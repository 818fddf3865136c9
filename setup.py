"""The package map: `envs/` and `experiments/` install inside `meta_rl`, the one top-level name."""

from setuptools import setup

setup(
    packages=[
        "meta_rl",
        "meta_rl.algos",
        "meta_rl.app",
        "meta_rl.cluster",
        "meta_rl.core",
        "meta_rl.datasets",
        "meta_rl.envs",
        "meta_rl.experiments",
        "meta_rl.offline",
        "meta_rl.sim",
    ],
    package_dir={"meta_rl.envs": "envs", "meta_rl.experiments": "experiments"},
    package_data={"meta_rl": ["py.typed"]},
)
