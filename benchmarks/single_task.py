"""PPO and SAC beside those of Stable-Baselines3, which has to be installed.

python benchmarks/single_task.py race WHO SEED    # to a return of 3,000 on the cheetah
python benchmarks/single_task.py their-sac        # its SAC
"""

import tempfile
import time
from typing import Literal

import gymnasium
import numpy as np
import typer

import meta_rl

EPISODES = 20
app = typer.Typer(add_completion=False)


def returns_on_gymnasium(env_id, policy):
    """In a plain loop over Gymnasium's own class."""
    env, returns = gymnasium.make(env_id), []
    for episode in range(EPISODES):
        (observation, _), over = env.reset(seed=10_000 + episode), False
        returns.append(0.0)
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            returns[-1], over = returns[-1] + float(reward), terminated or truncated
    return returns


def our_returns(seed):
    """Yields the env steps so far, and the mean training return of the latest episodes."""
    with tempfile.TemporaryDirectory() as folder:
        run = meta_rl.Run.create("ppo-cheetah", {"seed": seed, "threads": 1}, folder)
        for row in run.iterations():
            yield row["n_timesteps"], row.get("Step_0-AverageReturn", -np.inf)


def their_returns(seed, tuned):
    """With the cheetah's settings from the RL Baselines3 Zoo, or else with those of our preset."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    if tuned:
        copies, network = 1, {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256]}
        network["activation_fn"] = torch.nn.ReLU
        keys = {"n_steps": 512, "batch_size": 64, "n_epochs": 20, "learning_rate": 2.0633e-5}
        keys |= {"gae_lambda": 0.92, "clip_range": 0.1, "ent_coef": 4.01762e-4}
        keys |= {"max_grad_norm": 0.8, "vf_coef": 0.58096}
    else:
        copies, network = 16, {"log_std_init": np.log(0.6)}
        keys = {"n_steps": 256, "batch_size": 256, "n_epochs": 10, "gae_lambda": 0.95}
    env = VecNormalize(make_vec_env("HalfCheetah-v5", copies, seed), gamma=0.98)
    keys |= {"gamma": 0.98, "policy_kwargs": network, "seed": seed, "stats_window_size": 16}
    model = PPO("MlpPolicy", env, device="cpu", **keys)
    if not tuned:
        model.lr_schedule = lambda _: 5e-4 * 0.18 ** (model.num_timesteps / 1e6)
    while model.num_timesteps < 1e6:
        model.learn(4096, reset_num_timesteps=False)
        yield model.num_timesteps, np.mean([each["r"] for each in model.ep_info_buffer] or -np.inf)


@app.command()
def race(who: Literal["ours", "sb3-zoo", "sb3-ours"], seed: int, minutes: float = 15):
    """On one core, until the last 16 training episodes earn 3,000, or 1M steps or the time end."""
    curve = our_returns(seed) if who == "ours" else their_returns(seed, who == "sb3-zoo")
    began, points = time.perf_counter(), []
    for steps, earned in curve:
        seconds = time.perf_counter() - began
        points += [(seconds, steps, earned)] if earned > -np.inf else []
        if earned >= 3000 or seconds > 60 * minutes:
            break
    print(who, seed, "{:.0f} s, {:,} steps: {:.0f}".format(*points[-1]))


@app.command()
def their_sac(steps: int = 100_000, seed: int = 1):
    """Stable-Baselines3's default SAC on one core. Start ours beside it."""
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    model, began = SAC("MlpPolicy", "HalfCheetah-v5", seed=seed, device="cpu"), time.perf_counter()
    model.learn(steps)
    print(f"{(time.perf_counter() - began) / 60:.1f} minutes")
    for deterministic in False, True:

        def policy(observation, deterministic=deterministic):
            return model.predict(observation, deterministic=deterministic)[0]

        print(f"{deterministic=}", np.mean(returns_on_gymnasium("HalfCheetah-v5", policy)))


if __name__ == "__main__":
    app()
