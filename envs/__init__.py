"""The task families. Importing this registers each with Gymnasium as `meta_rl/<Name>-v0`."""

from typing import Any

import gymnasium

from meta_rl.sim.family import Family
from meta_rl.sim.wrappers import normalize

from .ant import AntRandDirec2DEnv, AntRandDirecEnv, AntRandGoalEnv, AntRandParamsEnv
from .bipeds import (
    HopperRandParamsEnv,
    Walker2DRandDirecEnv,
    Walker2DRandParamsEnv,
    Walker2DRandVelEnv,
)
from .exploring import GridworldEnv, SparsePointEnv
from .go1 import Go1Env
from .gymnasium_v5 import HalfCheetahV5, HopperV5, SwimmerV5, Walker2dV5
from .half_cheetah import HalfCheetahRandDirecEnv, HalfCheetahRandParamsEnv, HalfCheetahRandVelEnv
from .humanoid import HumanoidRandDirec2DEnv, HumanoidRandDirecEnv
from .meta_world import MetaWorld
from .motors import AntRandLegEnv, HalfCheetahRandMotorsEnv
from .point import (
    FreePointEnv,
    MetaPointEnv,
    MetaPointEnvCorner,
    MetaPointEnvMomentum,
    MetaPointEnvWalls,
    MetaPointGoalEnv,
    Navigation2DEnv,
    PointPixelsEnv,
)
from .reacher import ReacherRandGoalEnv
from .swimmer import SwimmerRandVelEnv
from .tabular import BernoulliBanditEnv, GaussianBanditEnv, TabularMDPEnv
from .throw import ThrowEnv

FAMILIES: dict[str, type[Family]] = {
    family.__name__: family
    for family in (
        MetaPointEnv,
        MetaPointGoalEnv,
        PointPixelsEnv,
        MetaPointEnvCorner,
        MetaPointEnvMomentum,
        MetaPointEnvWalls,
        Navigation2DEnv,
        SparsePointEnv,
        GridworldEnv,
        BernoulliBanditEnv,
        GaussianBanditEnv,
        TabularMDPEnv,
        HalfCheetahRandDirecEnv,
        HalfCheetahRandVelEnv,
        HalfCheetahRandParamsEnv,
        HopperRandParamsEnv,
        Walker2DRandDirecEnv,
        Walker2DRandVelEnv,
        Walker2DRandParamsEnv,
        AntRandDirecEnv,
        AntRandDirec2DEnv,
        AntRandGoalEnv,
        AntRandParamsEnv,
        HumanoidRandDirecEnv,
        HumanoidRandDirec2DEnv,
        SwimmerRandVelEnv,
        HalfCheetahRandMotorsEnv,
        AntRandLegEnv,
        ThrowEnv,
        ReacherRandGoalEnv,
        Go1Env,
    )
}

REGISTERED = FAMILIES | {"MetaWorld": MetaWorld}  # which needs an extra
NAMED = REGISTERED | {"FreePointEnv": FreePointEnv}  # all that `env=` takes; this one has no tasks

# Gymnasium ids that run on the batched engine.
BATCHED_IDS = {
    "HalfCheetah-v5": HalfCheetahV5,
    "Hopper-v5": HopperV5,
    "Walker2d-v5": Walker2dV5,
    "Swimmer-v5": SwimmerV5,
}


def make_family(family: str, render_mode: str | None = None, **arguments: Any) -> Family:
    """The entry point of the registered ids. It takes the `render_mode` that Gymnasium passes."""
    env = NAMED[family](**arguments)
    if render_mode is not None:
        if render_mode not in env.metadata["render_modes"]:
            gymnasium.logger.warn(f"{family} has no render_mode={render_mode!r}")
        env.render_mode = render_mode
    return env


make_family.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]
for _name, _family in REGISTERED.items():
    gymnasium.register(
        f"meta_rl/{_name}-v0",
        "meta_rl.envs:make_family",
        max_episode_steps=_family.horizon,
        kwargs={"family": _name},
    )

__all__ = ["FAMILIES", "BATCHED_IDS", "FreePointEnv", "MetaWorld", "normalize", *FAMILIES]
