#!/bin/sh
# Runs the tests on the oldest libraries that pyproject.toml allows, and on the newest.
#
#     tests/extended/versions.sh [oldest|newest [ENVIRONMENT [PYTEST ARGUMENTS]]]
#
# ENVIRONMENT is installed into, and is made where it is missing: .venv-oldest with $OLDEST_PYTHON (python3.10),
# .venv-newest with $PYTHON (python3). A torch that it holds is kept if it is the wanted version.
set -eu
cd "$(dirname "$0")/../.."
if [ $# -eq 0 ]; then
    tests/extended/versions.sh oldest
    exec tests/extended/versions.sh newest
fi
case $1 in
    oldest) maker=${OLDEST_PYTHON:-python3.10} ;;
    newest) maker=${PYTHON:-python3} ;;
    *) echo "versions.sh: '$1' is neither 'oldest' nor 'newest'" >&2; exit 2 ;;
esac
which=$1 environment=${2:-.venv-$1}
shift $(($# > 1 ? 2 : 1))
python=$environment/bin/python
if [ ! -x "$python" ] && ! "$maker" -m venv "$environment"; then
    echo "versions.sh: cannot make $environment with $maker; set OLDEST_PYTHON or PYTHON, or name an environment" >&2
    exit 2
fi

# Every `name>=floor` of the dependencies and the extras.
floors=$(sed -n '/^dependencies/,/^dev = /p' pyproject.toml | grep -oE '[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' | sort -u)
if [ "$which" = oldest ]; then
    # Lightning 2.2 and TensorBoard 2.16 use names that setuptools and protobuf have since dropped.
    # Any build of torch will do.
    wanted="$(echo "$floors" | sed 's/>=/==/; /^torch=/s/$/.0.*/') setuptools<80 protobuf<5"
else
    wanted="--upgrade $floors"
fi
tools='boto3 build cloudpickle hypothesis jsonargparse[signatures]<5 mlflow-skinny playwright pytest pytest-timeout pyyaml scikit-learn setuptools>=70.1 trio wandb'
set -f
# shellcheck disable=SC2086
"$python" -m pip install --quiet $wanted $tools --editable .
"$python" --version
# shellcheck disable=SC2086
"$python" -m pip list --format=freeze | grep -iE "^($(echo $floors | sed 's/\[[a-z]*\]//g; s/>=[0-9.]*//g; s/ /|/g'))=="
exec "$python" -m pytest "$@"
