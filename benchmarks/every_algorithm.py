"""What one inner step gains on unseen tasks, before and after meta-training, for each algorithm.

python benchmarks/every_algorithm.py [KEY=VALUE ...]
"""

import sys

import numpy as np

from meta_rl import Tester, logger
from meta_rl.runs import catalog, config
from meta_rl.runs.experiment import Experiment
from meta_rl.util.stats import t_interval

SMALLER = {"meta_batch_size": 10, "max_path_length": 20}
DICE = {"inner_lr": 0.03}  # its gradient is longer: at 0.2 an untrained step gains nearly all


def gains(trained, judge):
    """[tasks], always on the judge's 40 tasks."""
    parts = judge.algo, judge.env, judge.sampler, judge.processor, trained.policy
    return np.diff(Tester(*parts, n_itr=2).train())[:, 0]


def interval(values):
    return "{:.1f} [{:.1f}, {:.1f}]".format(values.mean(), *t_interval(values))


if __name__ == "__main__":
    logger.configure(format_strs=())
    print("| `algo=` | Gain before training | Gain after | Difference |\n|---|---|---|---|")
    for name, (method, _) in catalog.ALGORITHMS.items():
        if method.adapts_by != "steps" or name == "cavia-dynamics":  # the point's task is a reward
            continue
        keys = SMALLER | (DICE if "dice" in name else {})
        keys |= config.parse_overrides(sys.argv[1:]) | {"algo": name}
        judge = Experiment(config.load("point", keys | {"meta_batch_size": 40})).trainer
        trainer = Experiment(config.load("point", keys)).trainer
        before = gains(trainer, judge)
        trainer.train()
        after = gains(trainer, judge)
        cells = f"`{name}`", interval(before), interval(after), interval(after - before)
        print("|", " | ".join(cells), "|", flush=True)
