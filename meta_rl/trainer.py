"""The training loop: sample, process, adapt, step."""

import contextlib
import copy
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meta_rl.algos.base import MAMLAlgo
from meta_rl.cluster.shards import RayShards
from meta_rl.core import checkpoint, logger
from meta_rl.core.checks import Count, InnerSteps, Natural, Width, agreed, checked
from meta_rl.core.devices import get_device
from meta_rl.core.episodes import Arrays
from meta_rl.core.errors import EnvError, UserError, WorkerLost
from meta_rl.core.formats import Row
from meta_rl.core.inner import InnerRule
from meta_rl.core.samples import Processed, TaskSamples
from meta_rl.core.shards import Shard, Shards
from meta_rl.core.threads import serial_kernels
from meta_rl.policies import Policy
from meta_rl.processing import Processor
from meta_rl.sampling import MAMLSampler
from meta_rl.sim.family import Family
from meta_rl.sim.protocol import env_name, has_tasks
from meta_rl.stretches import join_carries

MAX_LOSSES = 4  # in one iteration; then it is the work itself that kills them


class Trainer:
    """Runs until `n_itr` iterations or `max_steps` env steps, whichever comes first.

    `task` trains on that one task alone. `ray_workers` shares the tasks out among Ray actors, each
    with `worker_threads` cores. `sess` is accepted for ProMP's scripts and not used.
    """

    @checked
    def __init__(
        self,
        algo: MAMLAlgo,
        env: Any,
        sampler: MAMLSampler,
        sample_processor: Processor,
        policy: Policy,
        n_itr: Natural | None = None,
        start_itr: Natural = 0,
        num_inner_grad_steps: InnerSteps | None = None,
        sess: Any = None,
        *,
        task: Any = None,
        max_steps: Count | None = None,
        num_shards: Count = 1,
        ray_workers: Natural = 0,
        ray_address: str = "local",
        worker_threads: Width = 1,
    ) -> None:
        self.ray_workers, self.ray_address = ray_workers, ray_address
        self.worker_threads = worker_threads
        self.algo, self.env, self.sampler, self.policy = algo, sampler.env, sampler, policy
        self.processor, self.task, self.num_shards = sample_processor, task, num_shards
        self.n_itr, self.max_steps = n_itr, max_steps
        self.itr, self.n_timesteps, self.elapsed = start_itr, 0, 0.0
        self.carry: Arrays | None = None  # all shards' open episodes, where they can be saved
        steps = agreed(
            "num_inner_grad_steps",
            trainer=num_inner_grad_steps,
            algorithm=algo.num_inner_grad_steps,
        )
        self.num_inner_grad_steps = 1 if steps is None else steps
        sampler.join(env, algo, sample_processor)
        self._check()

    def _check(self) -> None:
        algo, sampler, processor = self.algo, self.sampler, self.processor
        if self.ray_workers and get_device() != "cpu":
            raise UserError("Ray workers compute on the CPU: use device=cpu with ray_workers")
        if self.n_itr is None and self.max_steps is None:
            raise UserError("set n_itr or max_steps")
        if algo.policy is not self.policy or sampler.policy is not self.policy:
            raise UserError(
                "the trainer, the algorithm and the sampler need the same policy object"
            )
        if self.task is not None and not has_tasks(sampler.env):
            raise UserError(f"{env_name(sampler.env)} has no tasks, so it takes no task")
        if self.task is not None and isinstance(family := sampler.env.unwrapped, Family):
            family.check_task(self.task)
        if self.num_inner_grad_steps and not has_tasks(sampler.env):
            raise UserError(
                f"{env_name(sampler.env)} has no tasks to adapt to: give it sample_tasks, set_task "
                "and get_task, or use a single-task algorithm such as ppo"
            )
        if self.num_inner_grad_steps and processor.holder is not TaskSamples:
            raise UserError("an inner step needs each task apart: use MAMLSampleProcessor")
        if sampler.steps_per_env and not getattr(processor.baseline, "is_critic", False):
            raise UserError(
                "steps_per_env cuts episodes short, and only a critic can value the rest: "
                "use MLPBaseline, or steps_per_env=null"
            )
        if not algo.needs <= processor.provides:
            dice = "DiceMAMLSampleProcessor" + " with a return_baseline" * (len(algo.needs) > 1)
            wanted = dice if "adjusted_rewards" in algo.needs else "MAMLSampleProcessor"
            raise UserError(f"{type(algo).__name__} needs its samples from {wanted}")

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        if self.n_itr == 0:
            return 1
        limits = (self.itr, self.n_itr), (self.n_timesteps, self.max_steps)
        return max(min(done / limit, 1) for done, limit in limits if limit)

    def train(self, callback: Callable[[Row], None] | None = None) -> None:
        """`callback` gets each iteration's log row, once that iteration is safely on disk."""
        with contextlib.closing(self.iterations()) as rows:
            for row in rows:
                if callback:
                    callback(row)

    def iterations(self) -> Generator[Row, None, None]:
        """The same loop, for a caller who wants to hold it."""
        with contextlib.closing(self.make_shards()) as shards:
            while self.progress < 1:
                self._iterate_despite_losses(shards)
                row = logger.dumpkvs()
                self.save()
                yield row

    def _iterate_despite_losses(self, shards: Shards) -> None:
        before = copy.deepcopy(self.state_dict()) if self.ray_workers else {}
        for _ in range(MAX_LOSSES):
            try:
                return self.iterate(shards)
            except WorkerLost as loss:
                logger.log(f"{loss}; repeating iteration {self.itr}")
                self.load_state_dict(before)
        raise EnvError(f"workers died {MAX_LOSSES} times in iteration {self.itr}; see log.txt")

    def make_shards(self) -> Shards:
        tasks = self.sampler.num_tasks
        count = min(self.ray_workers or self.num_shards, tasks)
        if count == 1 and not self.ray_workers:
            return Shards([Shard([], self.sampler)])
        shares = np.array_split(np.arange(tasks), count)
        samplers = [self.sampler.share(int(share[0]), len(share), self.policy) for share in shares]
        shards = [Shard([], sampler, rank) for rank, sampler in enumerate(samplers)]
        if self.ray_workers:
            return RayShards(shards, self.ray_address, self.worker_threads)
        return Shards(shards)

    @serial_kernels()
    def iterate(self, shards: Shards) -> None:
        """One iteration. Its figures are left in the logger's row."""
        began, watch = time.perf_counter(), _Stopwatch()
        logger.logkvs({"Itr": self.itr, "n_timesteps": None})
        tasks = self.sampler.draw_tasks(self.itr, self.task)
        with watch("Time-Sampling"):
            shards.map(_begin, self.policy.state_dict(), tasks, self.itr, self.carry)
        steps = 0
        for k in range(self.num_inner_grad_steps + 1):
            with watch("Time-Sampling"):
                sampled, figures = shards.sum(_sample, self.processor.holder)
            with watch("Time-SampleProc"):
                figures |= self.processor.process(shards)
            own = {key: figures.pop(key) for key in self.processor.columns}
            logger.log_figures(figures, f"Step_{k}-")
            logger.log_figures(own)
            steps += sampled
            if k < self.num_inner_grad_steps:
                with watch("Time-InnerStep"):
                    shards.map(_adapt, self.algo.rule)
        with watch("Time-OuterStep"):
            logger.logkvs(self.algo.update(shards))
        if self.sampler.steps_per_env:
            self.carry = join_carries(shards.map(_carry))

        seconds = time.perf_counter() - began
        self.itr, self.n_timesteps = self.itr + 1, self.n_timesteps + steps
        self.elapsed += seconds
        if self.num_inner_grad_steps:
            watch.seconds["Time-TotalInner"] = seconds - watch.seconds["Time-OuterStep"]
            watch.seconds["Time-MAMLSteps"] = seconds
        else:
            watch.seconds["Time-Optimization"] = watch.seconds.pop("Time-OuterStep")
        logger.logkvs({"n_timesteps": self.n_timesteps, "Time": self.elapsed, "ItrTime": seconds})
        logger.logkvs(watch.seconds)

    def save(self) -> None:
        folder = logger.get_dir()
        if folder is None:
            return
        snapshot = {"policy": self.policy, "env": self.env, "baseline": self.processor.baseline}
        logger.save_itr_params(self.itr - 1, {"itr": self.itr - 1} | snapshot, self.progress == 1)
        checkpoint.save(Path(folder) / checkpoint.NAME, self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "itr": self.itr,
            "n_timesteps": self.n_timesteps,
            "elapsed": self.elapsed,
            "seed": self.sampler.seed,
            "policy": self.policy.state_dict() | {"inner_rule": None},  # the algorithm restores it
            "algo": self.algo.state_dict(),
            "processor": self.processor.state_dict(),
            "carry": self.carry,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.itr, self.n_timesteps = state["itr"], state["n_timesteps"]
        self.elapsed, self.sampler.seed = state["elapsed"], state["seed"]
        self.policy.load_state_dict(state["policy"])
        self.algo.load_state_dict(state["algo"])
        self.processor.load_state_dict(state["processor"])
        self.carry = state.get("carry")


def _begin(
    shard: Shard, policy: dict[str, Any], tasks: Sequence[Any], itr: int, carry: Arrays | None
) -> None:
    sampler = shard.sampler
    shard.stages.clear()
    sampler.policy.load_state_dict(policy)
    sampler.set_tasks(tasks[sampler.first_task :][: sampler.num_tasks], itr)
    if carry:
        first, count = (n * sampler.envs_per_task for n in (sampler.first_task, sampler.num_tasks))
        sampler.carry = {key: value[first : first + count] for key, value in carry.items()}
    elif itr == 0:  # it may be a second attempt, after a lost worker
        sampler.carry = None


def _carry(shard: Shard) -> Arrays | None:
    return shard.sampler.carry


def _sample(shard: Shard, holder: type[Processed]) -> tuple[int, logger.Figures]:
    episodes = shard.sampler.obtain_samples()
    shard.stages.append(holder(episodes))
    return len(episodes.rewards), shard.sampler.figures


def _adapt(shard: Shard, rule: InnerRule) -> None:
    shard.sampler.policy.adapt(shard.latest, rule)


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - began
