"""A list of `randomize`, checked against an env: its rules, its effects, and all that they draw."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from meta_rl.data.env_facts import Env, env_name
from meta_rl.data.episodes import Arrays
from meta_rl.sim.randomize.draws import Drawn
from meta_rl.sim.randomize.effects import ActionDelay, Effect, ObservationNoise, Push, read_effect
from meta_rl.sim.randomize.rules import Rules, is_effect
from meta_rl.util.errors import UserError

DELAY, BIAS = "action_delay", "observation_bias"  # their names in a task


class Entries:
    """Sorts the entries by what they do.

    Args:
        entries: The rules and effects, as dicts.
        env: The env that they are for.
        given: Examples of the model's fields that the env's own tasks set, as `Rules` takes them.
    """

    def __init__(self, entries: Sequence[Any], env: Env, given: Arrays) -> None:
        self.rules: Rules | None = None
        self.delay: ActionDelay | None = None
        self.noises: dict[str, ObservationNoise] = {}  # each by the name of its bias
        self.pushes: list[Push] = []
        self.drawn: list[Drawn] = []
        if not all(map(is_effect, entries)):
            if not isinstance(model := getattr(env.unwrapped, "model", None), mujoco.MjModel):
                raise UserError(f"randomize needs a MuJoCo model, and {env_name(env)} has none")
            self.rules = Rules(entries, model, given)
            labels = self.rules.draw_names(model)
            self.drawn += [Drawn(k, p.rule, labels[k]) for k, p in self.rules.placed.items()]
        for number, entry in enumerate(entries, 1):
            if is_effect(entry):
                try:
                    self._add(read_effect(entry, env), number)
                except UserError as error:
                    raise UserError(f"randomize, entry {number}: {error}") from None
        self.of_task = [each for each in self.drawn if each.entry.redraw == "task"]
        self.nuisances = [each for each in self.drawn if each.entry.redraw == "episode"]
        self.timed = [each for each in self.drawn if each.entry.at_step]
        self.has_effects = bool(self.delay or self.noises or self.pushes)

    def _add(self, effect: Effect, number: int) -> None:
        if isinstance(effect, Push):
            self.pushes.append(effect)
        elif isinstance(effect, ActionDelay):
            if self.delay:
                raise UserError("there is an action_delay already")
            self.delay = effect
            self.drawn.append(Drawn(DELAY, effect, [DELAY]))
        else:
            taken = any(each.name == BIAS for each in self.drawn)
            name = BIAS if effect.bias and not taken else f"{BIAS}#{number}"
            self.noises[name] = effect
            if effect.bias:
                self.drawn.append(Drawn(name, effect, [f"{name}[{k}]" for k in effect.places]))

    @property
    def task_sizes(self) -> dict[str, int]:
        return {name: size for each in self.of_task for name, size in each.sizes.items()}

    @property
    def meaning(self) -> list[Any]:
        """Equal for two lists if a task has the same draws under both, and they do the same."""
        rules = {name: rest for name, *rest in self.rules.meaning} if self.rules else {}
        return [(each.sizes, rules.get(each.name, each.labels)) for each in self.of_task]

    def check_draws(self, draws: Arrays) -> None:
        """Refuses a task's delay that the effect has no room for."""
        if self.delay and DELAY in draws:
            most = self.delay.steps[1]
            if not np.isin(draws[DELAY], range(most + 1)).all():
                raise UserError(f"a task's {DELAY} has to be a whole number from 0 to {most}")

    def check_horizon(self, steps: int) -> None:
        """Refuses what would never happen in an episode of so many steps."""
        limit = f"but an episode has only max_path_length={steps} steps"
        if self.delay and self.delay.steps[1] >= steps:
            raise UserError(f"randomize: {DELAY} is up to {self.delay.steps[1]} steps, {limit}")
        for each in self.drawn:
            if (last := max(each.entry.at_step or [0])) >= steps:
                raise UserError(f"randomize: {each.name} has an at_step of {last}, {limit}")
