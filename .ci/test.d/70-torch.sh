#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and tests it there.
# Arguments go to pytest; with none, PyTorch's own suite runs too.
set -euo pipefail
source .ci/lib.sh

python=$WEFT_TOOLS/torch/bin/python
if [ ! -x "$python" ]; then
	missing "weft_torch: needs PyTorch in $python (.ci/run installs it)"
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" python/build python/*.egg-info' EXIT
# The tests of installing build the extension three times more.
if [ -x "$WEFT_TOOLS/torch/bin/ccache" ]; then export CXX="$WEFT_TOOLS/torch/bin/ccache ${CXX:-c++}"; fi

"$python" -m pip -q wheel --no-index --no-deps --no-build-isolation -w "$scratch" ./python
"$python" -m pip -q install --no-index --no-deps --root-user-action ignore --target "$scratch/site" "$scratch"/*.whl
export PYTHONPATH=$scratch/site PATH=$scratch/site/bin:$PATH
if [ $# -gt 0 ]; then
	"$python" -m pytest -q python/tests "$@"
	exit
fi

# Both spend much of their time waiting, so they run side by side.
"$python" python/tests/torch_suite.py --at-least 176 >"$scratch/suite.log" 2>&1 &
suite=$! status=0
"$python" -m pytest -q python/tests || status=$?
wait "$suite" || status=$?
grep -Ev '^(passed|skipped) ' "$scratch/suite.log"
exit "$status"
