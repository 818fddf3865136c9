#!/usr/bin/env bash
# Installs the core alone in a new venv, and uses it beside an `envs` package that is not ours.
#   tests/install.sh wheel|sdist|git|editable [pip arguments, such as a constraints file]
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONDONTWRITEBYTECODE  # or each command would compile torch again

"${PYTHON:-python3}" -m venv venv
case "$1" in wheel | sdist)
  mkdir source && cp -a "$root"/{meta_rl,envs,experiments,setup.py,pyproject.toml,README.md,LICENSE} source
  venv/bin/pip install --quiet build && venv/bin/python -m build --quiet "--$1" --outdir dist source ;;
esac
case "$1" in
  wheel) source=(dist/*.whl) ;;
  sdist) source=(dist/*.tar.gz) ;;
  git) source=("git+file://$root") # with links checked out as on Windows
    export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=core.symlinks GIT_CONFIG_VALUE_0=false ;;
  editable) source=(--editable "$root") ;;
  *) echo "choose wheel, sdist, git or editable" >&2 && exit 2 ;;
esac
venv/bin/pip install --quiet --no-compile torch==2.13.0 ${TORCH_ARGS:-}
venv/bin/pip install --quiet --no-compile "${source[@]}" "${@:2}"
export PATH="$work/venv/bin:$PATH"

mkdir -p project/envs && cd project
cat > envs/__init__.py << 'END'
from meta_rl.envs import HopperRandParamsEnv

class Mine(HopperRandParamsEnv):
    horizon = 10
END
meta-rl train hopper-params env=envs:Mine n_itr=2 --out run
meta-rl test run --tasks 2
meta-rl export run --out policy.pt2
test -s policy.pt2
meta-rl plot run --adaptation
test -s plot.png
meta-rl report run --tasks 2 --out table.csv
python -c "from importlib.resources import files; assert (files('meta_rl') / 'py.typed').is_file()"

names_extra() {
  ! meta-rl "${@:2}" 2> said && grep --fixed-strings "pip install \".[$1]\"" said
}
names_extra export export run
names_extra video video run
names_extra offline collect run --out data.hdf5
names_extra metaworld train ml1-reach
names_extra ray train point ray_workers=1
names_extra tensorboard train point format_strs=tensorboard
echo "The $1 install works."
