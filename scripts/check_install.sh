#!/usr/bin/env bash
# Install Bittrue as a user would, outside the checkout and with no extra, and quantize with it.
# "wheel" builds a wheel; "git" takes the last commit; "lowest" is the wheel with every dependency at its lower bound.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
corpus=${BITTRUE_CORPUS:-$root/../shared/corpus}
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
"${PYTHON:-python3}" -m venv venv

if [ "$1" = git ]; then
    venv/bin/pip install --quiet "git+file://$root"
else
    venv/bin/pip wheel --quiet --no-deps "$root"
    ([ "$1" != lowest ] || venv/bin/python "$root/scripts/requirements.py" --lowest) > pins.txt
    venv/bin/pip install --quiet --constraint pins.txt bittrue-*.whl
fi

venv/bin/bittrue demo
digits=$(echo venv/lib/python*/site-packages/bittrue/_demo)
for output in digits.onnx digits.c; do
    venv/bin/bittrue quantize "$digits/digits.onnx" --data "$digits/calibration.npz" --divisor 16 \
        --report report.html --quiet -o $output
done
if [ -d "$corpus" ]; then
    venv/bin/bittrue quantize "$corpus/models/imagenet/mobilenet_v2_1.0_224.onnx" --data "$corpus/data/imagenet/calib" \
        --divisor 127.5 --offset -1 --effort fast -o mobilenet.onnx
fi
