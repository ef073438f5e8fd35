#!/usr/bin/env bash
# Install from each kind of source (sdist, wheel, git) outside the checkout, check its files, and run the demo there.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"$PYTHON" -m venv venv
venv/bin/pip install --quiet build
venv/bin/python -m build --sdist --outdir . "$checkout" >/dev/null
for kind in ${*:-sdist wheel git}; do
    case $kind in
        sdist) source=$(ls itnet-*.tar.gz) ;;
        wheel) venv/bin/pip wheel --quiet --no-deps itnet-*.tar.gz && source=$(ls itnet-*.whl) ;;
        git) source=git+file://$checkout ;;
    esac
    venv/bin/pip install --quiet "$source"
    git -C "$checkout" ls-files itnet itcore ':!*.pyx' | (cd venv/lib/*/site-packages && xargs ls >/dev/null)
    venv/bin/itnet demo | grep "3-11-44"
    venv/bin/pip uninstall --quiet --yes itnet
done
