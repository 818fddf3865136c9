"""The task families. Importing this registers each with Gymnasium as `meta_rl/<Name>-v0`."""

import gymnasium

from meta_rl.sim.wrappers import normalize

from .ant import AntRandDirec2DEnv, AntRandDirecEnv, AntRandGoalEnv, AntRandParamsEnv
from .bipeds import (
    HopperRandParamsEnv,
    Walker2DRandDirecEnv,
    Walker2DRandParamsEnv,
    Walker2DRandVelEnv,
)
from .gymnasium_v5 import HalfCheetahV5, HopperV5, SwimmerV5, Walker2dV5
from .half_cheetah import HalfCheetahRandDirecEnv, HalfCheetahRandParamsEnv, HalfCheetahRandVelEnv
from .humanoid import HumanoidRandDirec2DEnv, HumanoidRandDirecEnv
from .point import (
    FreePointEnv,
    MetaPointEnv,
    MetaPointEnvCorner,
    MetaPointEnvMomentum,
    MetaPointEnvWalls,
    MetaPointGoalEnv,
    Navigation2DEnv,
)
from .swimmer import SwimmerRandVelEnv
from .tabular import BernoulliBanditEnv, GaussianBanditEnv, TabularMDPEnv

FAMILIES = {
    family.__name__: family
    for family in (
        MetaPointEnv,
        MetaPointGoalEnv,
        MetaPointEnvCorner,
        MetaPointEnvMomentum,
        MetaPointEnvWalls,
        Navigation2DEnv,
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
    )
}

# Gymnasium ids that run on the batched engine.
TWINS = {
    "HalfCheetah-v5": HalfCheetahV5,
    "Hopper-v5": HopperV5,
    "Walker2d-v5": Walker2dV5,
    "Swimmer-v5": SwimmerV5,
}

for _name, _family in FAMILIES.items():
    gymnasium.register(
        f"meta_rl/{_name}-v0", f"meta_rl.envs:{_name}", max_episode_steps=_family.horizon
    )

__all__ = ["FAMILIES", "TWINS", "FreePointEnv", "normalize", *FAMILIES]
