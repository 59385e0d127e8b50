#!/bin/sh
# Builds Horovod against the torch of the environment $1, into the folder $2. Takes about ten minutes.
set -eu
python=$1/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1
export HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 MAKEFLAGS=-j2
"$python" -m pip install -q --target "$work/tools" "setuptools<80" wheel
export PYTHONPATH="$work/tools"
"$python" -m pip download -q --no-deps --no-binary horovod --no-build-isolation -d "$work" horovod==0.28.1
tar -xzf "$work/horovod-0.28.1.tar.gz" -C "$work"
# torch's headers need C++17.
find "$work/horovod-0.28.1" -name CMakeLists.txt -exec sed -i 's/CXX_STANDARD 14/CXX_STANDARD 17/' {} +
"$python" -m pip install -q --no-deps --no-build-isolation --target "$2" "$work/horovod-0.28.1" cloudpickle cffi pycparser
