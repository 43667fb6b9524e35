#!/bin/sh
# Install learn2learn 0.2.0 into the environment of PYTHON, which already has torch and torchvision.
#
# Its source archive ships C files from an old Cython, and they don't compile on Python 3.11 or
# later. This writes them again from their .pyx files. It needs a C compiler.
set -eu

if [ $# -ne 1 ]; then
    echo "usage: $0 PYTHON" >&2
    exit 2
fi
python=$1
version=0.2.0
sha256=69f1d7cb0d0a6be7a2c6ad8e83e2ebbe70fb05e51d61e45e63078b40c75ea419

if "$python" -c "import learn2learn" 2>/dev/null; then
    echo "learn2learn is already installed"
    exit 0
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo "learn2learn==$version --hash=sha256:$sha256" >"$work/archive.txt"
"$python" -m pip download --quiet --no-deps --no-binary learn2learn --dest "$work" -r "$work/archive.txt"
tar -xzf "$work/learn2learn-$version.tar.gz" -C "$work"
source=$work/learn2learn-$version

"$python" -m pip install --quiet --target "$work/tools" "cython>=3"
PYTHONPATH=$work/tools "$python" -m cython -3 "$source"/learn2learn/data/*.pyx

# Only what it needs in order to import, held to the torch and numpy that are there. Of the rest that
# it declares, qpth serves its MetaOptNet head alone.
"$python" -m pip list --format freeze | grep -iE '^(torch|torchvision|numpy)==' >"$work/keep.txt"
"$python" -m pip install --quiet --constraint "$work/keep.txt" gym scipy requests
"$python" -m pip install --quiet --no-deps "$source"
"$python" -c "import learn2learn; print('installed learn2learn', learn2learn.__version__)"
