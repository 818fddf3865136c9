from pathlib import Path

import pytest

from meta_rl.experiments import gradient_variance, hessian_bias
from meta_rl.support.formats import read_csv


@pytest.mark.parametrize("seed", range(3))
def test_only_dice_has_the_true_hessian(seed):
    errors = hessian_bias.relative_errors(seed)
    assert all(gradient < 1e-12 for gradient, _ in errors.values())
    assert errors["dice"][1] < 1e-12
    assert errors["likelihood_ratio"][1] > 1e-3
    assert errors["log_likelihood"][1] > 1e-3


def test_gradient_variance_study_writes_its_figures():
    keys = ["meta_batch_size=2", "rollouts_per_meta_task=4", "max_path_length=5"]
    gradient_variance.main(keys, "point", points=2, gap=1, repeats=3, out=Path("study.png"))
    rows = read_csv(Path("study.csv"))
    assert [row["estimator"] + row["itr"] for row in rows] == ["DiCE0", "DiCE1", "LVC0", "LVC1"]
    assert all(float(row["relative_std"]) > 0 for row in rows)
    assert Path("study.png").read_bytes().startswith(b"\x89PNG")
