"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from meta_rl.data.samples import PooledSamples, TrialSamples
from meta_rl.learn.critic import Transitions, TwinCritics
from meta_rl.learn.optim import Adam
from meta_rl.learn.step_rules import RateKeys
from meta_rl.methods.method import Method, Stopwatch
from meta_rl.methods.sac.policy import SquashedPolicy, squashed_sample
from meta_rl.methods.sac.replay import FILE, ReplayProcessor, Steps
from meta_rl.nets.policy import Policy
from meta_rl.rollout.sampler import MAMLSampler
from meta_rl.rollout.workers.pool import Workers
from meta_rl.util.checks import Fraction, Natural, Positive, Real, Sizes, Width
from meta_rl.util.errors import TrainingDiverged, UserError
from meta_rl.util.keys import Role, Values, configurable, without
from meta_rl.util.logger import Figures
from meta_rl.util.runtime import on_device
from meta_rl.util.seeding import next_seed, stream

Draw = dict[str, Tensor]  # all the data and the chance of one update
BLOCK_ROWS = 2**14  # of the updates that are drawn, and sent to the device, together


@configurable
class SAC(RateKeys, Method):
    """One Adam step on three losses, each of which reaches only its own parameters:

    - L_Q = Σₖ ⟨(Qₖ(s, a) − r − γ (1 − fell) (min Q̄(s′, a′) − α log π(a′|s′)))²⟩
    - L_π = ⟨α log π(ã|s) − min Q(s, ã)⟩
    - L_α = −log α ⟨log π(ã|s) + target_entropy⟩

    Args:
        policy: A `SquashedPolicy`.
        discount: γ.
        batch_size: The steps in each update; with `pearl`, of each of its tasks.
        q_sizes: The widths of the twin critics' hidden layers.
        target_rate: How far their targets Q̄ follow them at each update.
        updates_per_step: The updates for each env step that an iteration has taken, rounded up.
        warmup_steps: There are no updates until the replay has had so many steps.
        init_temperature: α at the start: the price of entropy, in units of reward.
        learn_temperature: Whether α moves, so as to keep the entropy at its target.
        target_entropy: For each number in an action, on the scale ±1.
    """

    policy_class: ClassVar[type[SquashedPolicy]] = SquashedPolicy
    processor_class = ReplayProcessor
    unused_keys = "normalization_scale", "trial_episodes"
    defaults = {
        "max_steps": 100_000,
        "meta_batch_size": 4,
        "rollouts_per_meta_task": 1,
        "hidden_sizes": (128, 128),
        "hidden_nonlinearity": "relu",
        "output_gain": 0.1,
        "normalize_obs": True,
        "discount": 0.98,
    }
    one_task = {"meta_batch_size": 1}

    policy: Policy
    _: KW_ONLY
    discount: Fraction = 0.99
    batch_size: Width = 256
    q_sizes: Sizes = (128, 128)
    target_rate: Fraction = 0.01
    updates_per_step: Positive = 1.0
    warmup_steps: Natural = 1000
    init_temperature: Annotated[Positive, Role.START] = 0.2
    learn_temperature: bool = True
    target_entropy: Annotated[Real, without("learn_temperature")] = -1.0

    def __post_init__(self) -> None:
        policy = self.policy
        if not isinstance(policy, self.policy_class) or bool(policy.state_size) != self.remembers:
            raise UserError(f"{type(self).__name__} needs a {self.policy_class.__name__}")
        inputs = policy.obs_dim + policy.extra_inputs + policy.action_dim
        self.q = TwinCritics(inputs, self.q_sizes)
        self.seed, self.itr = next_seed("algo"), 0
        self.critics = self.targets = self.q.initial(stream(self.seed, "critics"))  # [2, params]
        self.log_temperature = torch.tensor([math.log(self.init_temperature)])
        self.adam = Adam(self.learning_rate)
        self.env_edits: list[str] = []  # the keys of the env that changed since the replay began

    def join(self, sampler: MAMLSampler, processor: Any, inner_steps: int) -> None:
        super().join(sampler, processor, inner_steps)
        if not isinstance(processor, ReplayProcessor) or processor.policy is not self.policy:
            raise UserError(f"{type(self).__name__} needs a ReplayProcessor of its policy")
        self.sampler = sampler
        self.arrange(sampler, processor)

    def arrange(self, sampler: MAMLSampler, processor: ReplayProcessor) -> None:
        processor.arrange(sampler, None)

    def iterate(self, workers: Workers, progress: float) -> Figures:
        timed = Stopwatch()
        with timed("Time-Sampling"):
            figures = workers.sample(TrialSamples if self.remembers else PooledSamples)
        with timed("Time-SampleProc"):
            figures |= self.processor.process(workers)
        with timed("Time-Optimization"):
            figures |= self.learn(workers.env_steps, progress)
        return figures | timed.seconds

    @property
    def meta_params(self) -> Tensor:
        """All that an update moves."""
        return torch.cat([self.policy.params, self.critics.ravel(), self.log_temperature])

    def split(self, meta_params: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The policy's [params], the critics' [2, params], and log α [1]."""
        own, critics, last = meta_params.split([len(self.policy.params), self.critics.numel(), 1])
        return own, critics.view(2, -1), last

    # The data

    def draw(
        self, source: ReplayProcessor, rng: np.random.Generator, updates: int, reward_scale: float
    ) -> Draw:
        """For so many updates: each tensor is [updates, ...]."""
        steps = source.draw(rng, np.zeros((updates, 1), int), self.batch_size)
        return self.with_noise(steps, rng, reward_scale)

    def with_noise(self, steps: Steps, rng: np.random.Generator, reward_scale: float) -> Draw:
        """From steps [updates, tasks, n, size], with each update's tasks end to end."""
        inputs, actions, rewards, following, _, alive = (part.flatten(1, 2) for part in steps)
        noise = rng.standard_normal((len(actions), 2, *actions.shape[1:]), np.float32)
        batch = Transitions(
            inputs, actions, reward_scale * rewards[..., 0], following, alive[..., 0]
        )
        return batch._asdict() | {"noise": self.policy.tensor(noise)}

    @property
    def rows_per_update(self) -> int:
        return self.batch_size

    def _draws(self, source: ReplayProcessor, updates: int, reward_scale: float) -> Iterator[Draw]:
        rng, size = stream(self.seed, "updates", self.itr), BLOCK_ROWS // self.rows_per_update + 1
        for first in range(0, updates, size):
            block = self.draw(source, rng, min(size, updates - first), reward_scale)
            for parts in zip(*map(on_device, block.values()), strict=True):
                yield dict(zip(block, parts, strict=True))

    # The update

    def losses(self, meta_params: Tensor, targets: Tensor, draw: Draw) -> dict[str, Tensor]:
        """The terms whose sum is descended."""
        batch = Transitions(*(draw[name] for name in Transitions._fields))
        return self.soft_losses(*self.split(meta_params), targets, batch, draw["noise"])

    def soft_losses(
        self,
        params: Tensor,
        critics: Tensor,
        log_temperature: Tensor,
        targets: Tensor,
        batch: Transitions,
        noise: Tensor,
    ) -> dict[str, Tensor]:
        """Only L_Q passes a gradient to the batch's states. The noise is [2, n, action]."""

        def chosen(states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
            gaussian: Any = self.policy.head(params[None], states[None])
            actions, log_probs = squashed_sample(gaussian, noise)
            return actions[0], log_probs[0]

        with torch.no_grad():
            temperature = log_temperature.exp()
            actions, log_probs = chosen(batch.next_states, noise[0])
            values = self.q(targets, batch.next_states, actions).amin(0) - temperature * log_probs
            wanted = batch.backup(self.discount, values)
        errors = self.q(critics, batch.states, batch.actions) - wanted

        actions, log_probs = chosen(states := batch.states.detach(), noise[1])
        values = self.q(critics.detach(), states, actions).min(0).values
        losses = {
            "CriticLoss": 2 * errors.square().mean(),
            "ActorLoss": (temperature * log_probs - values).mean(),
        }
        if self.learn_temperature:
            lack = log_probs.detach().mean() + self.target_entropy * self.policy.action_dim
            losses["TemperatureLoss"] = -log_temperature[0] * lack
        return losses

    @torch.enable_grad()
    def learn(self, env_steps: int, progress: float) -> Figures:
        """An iteration's updates. Nothing returns from the device until the last is done."""
        source, reward_scale = self.processor, self.sampler.reward_scale
        total = int(source.replay.added.sum())
        updates = math.ceil(self.updates_per_step * env_steps) if total >= self.warmup_steps else 0
        params, targets, losses = on_device(self.meta_params), on_device(self.targets), {}
        self.adam.learning_rate = self.rate(progress, self.itr)
        self.adam.move(on_device)
        for draw in self._draws(source, updates, reward_scale):
            losses = self.losses(params.requires_grad_(), targets, draw)
            (gradient,) = torch.autograd.grad(list(losses.values()), [params])
            params = self.adam.unchecked_step(params.detach(), gradient)
            targets = targets.lerp(self.split(params)[1], self.target_rate)
        self.adam.move(Tensor.cpu)
        if not (params := params.cpu()).isfinite().all():
            raise TrainingDiverged("a parameter")
        self.policy.params, self.critics, self.log_temperature = self.split(params)
        self.targets, self.itr = targets.cpu(), self.itr + 1
        figures = {name: loss.item() for name, loss in losses.items()}
        return figures | {
            "Temperature": self.log_temperature.exp().item(),
            "Updates": self.adam.steps,
            "LearningRate": self.adam.learning_rate,
        }

    # What lasts

    def follow_edits(self, earlier: Values, of_env: Sequence[str]) -> None:
        self.env_edits = list(of_env)

    def check_room(self) -> None:
        self.processor.replay.check_room()

    def store(self, folder: Path) -> None:
        self.processor.replay.store(folder / FILE)

    def recover(self, folder: Path | None) -> None:
        if self.env_edits:
            raise UserError(
                f"the replay holds steps from before {' and '.join(self.env_edits)} changed, which "
                "this run would go on learning from: put back the old value, or start a new run"
            )
        self.processor.recover(folder)

    def start_from(self, other: Method) -> bool:
        if not isinstance(other, SAC) or other.critics.shape != self.critics.shape:
            return False
        self.critics, self.targets = other.critics, other.targets
        if self.learn_temperature:
            self.log_temperature = other.log_temperature
        return True

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name).numpy() for name in _TENSORS}
        return tensors | {"seed": self.seed, "itr": self.itr, "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["critics"].shape != self.critics.shape:
            raise UserError("the critics were trained with other q_sizes")
        for name in _TENSORS:
            setattr(self, name, torch.tensor(state[name]))
        self.seed, self.itr = state["seed"], state["itr"]
        self.adam.load_state_dict(state["adam"])


_TENSORS = "critics", "targets", "log_temperature"
