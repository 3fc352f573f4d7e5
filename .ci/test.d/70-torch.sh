#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and tests it there.
# Arguments go to pytest.
set -euo pipefail
source .ci/lib.sh

python=$WEFT_TOOLS/torch/bin/python
if [ ! -x "$python" ]; then
	missing "weft_torch: needs PyTorch in $python (.ci/run installs it)"
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch" python/build python/*.egg-info' EXIT

"$python" -m pip -q wheel --no-index --no-deps --no-build-isolation -w "$scratch" ./python
"$python" -m pip -q install --no-index --no-deps --root-user-action ignore --target "$scratch/site" "$scratch"/*.whl
cp -r python/tests "$scratch"
(cd "$scratch" && PYTHONPATH=$scratch/site "$python" -m pytest -q tests "$@")
