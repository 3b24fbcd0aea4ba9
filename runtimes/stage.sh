#!/usr/bin/env bash
# Put a platform's folder, the example and the library together in build/PLATFORM, ready to upload.
# usage: runtimes/stage.sh gcp|azure
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:?usage: runtimes/stage.sh gcp|azure}
stage=build/$platform
test -d "runtimes/$platform"

rm -rf "$stage"
mkdir -p "$stage/examples"
cp -R "runtimes/$platform/." "$stage/"
cp examples/orders.py "$stage/examples/"
"${PYTHON:-python3}" -m pip wheel -q --no-deps --wheel-dir "$stage" .
wheel=$(basename "$stage"/eventsource_fn-*.whl)
echo "./${wheel}[$platform,redis,rabbitmq,kafka]" > "$stage/requirements.txt"
echo "$PWD/$stage"
