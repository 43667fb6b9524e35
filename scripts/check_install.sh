#!/usr/bin/env bash
# Install the committed code from a wheel and from a git URL, each into a clean environment, and use it from
# another folder. It downloads the dependencies and both backbones.
set -euo pipefail

repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" source
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir wheel ./source

for package in "$work"/wheel/cnaps-*.whl "git+file://$repository"; do
    echo "== $package"
    rm -rf environment demo labels.csv gallery.html
    "${PYTHON:-python3}" -m venv environment
    environment/bin/pip install --quiet --no-compile "$package"
    ls environment/lib/python*/site-packages/{cnaps,episodes}/py.typed
    environment/bin/cnaps demo --out demo --steps 2 --tasks 2
    mkdir demo/examples
    classes=(demo/characters/test/*)
    cp -r "${classes[@]:0:2}" demo/examples
    environment/bin/cnaps predict --support demo/examples --query "${classes[0]}/0.png" \
        --out labels.csv --gallery gallery.html
    environment/bin/python -c "from cnaps import CNAPs; CNAPs.pretrained('resnet18')"
    test -s demo/report.html
    test -s gallery.html
    test "$(wc -l <labels.csv)" -eq 2
done
echo "Both installs work."
