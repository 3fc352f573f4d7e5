# shellcheck shell=bash
# Helpers for .ci/run, test.sh and the scripts in .ci/*.d.

# Where tools that are not the system's go. Tests and benchmarks look here too.
export WEFT_TOOLS=${WEFT_TOOLS:-$HOME/.cache/weft}

# This machine's nccl.conf must not sway a test.
export WEFT_NCCL_FILES=0

# The wheel is built with -trimpath. Building everything so, and with no debug data, saves minutes of compiling.
case ${GOFLAGS:-} in *-dwarf=false*) ;; *) GOFLAGS="$(go env GOFLAGS) -trimpath -gcflags=all=-dwarf=false" ;; esac
export GOFLAGS

# step NAME CMD...: run a command under a heading, and say how long it took.
step() {
	local name=$1 start=$SECONDS
	shift
	echo "=== $name"
	"$@"
	echo "--- $name: $((SECONDS - start)) s"
}

# start_spare CMD...: run a command in the background, on processor time that nothing else wants.
start_spare() {
	spare_log=$(mktemp)
	set -m # its own process group, to be ended whole
	(
		# A task that is only nice still delays the wake-ups of the tests' ranks.
		if [ "$(uname)" = Linux ]; then chrt --idle -p 0 "$BASHPID"; fi
		"$@"
	) >"$spare_log" 2>&1 </dev/null &
	spare=$!
	set +m
	trap 'rm -f "$spare_log"; [ -z "$spare" ] || kill -- "-$spare" 2>/dev/null || true' EXIT
}

# finish_spare: wait for that command, print its output, and fail if it did.
finish_spare() {
	local status=0
	wait "$spare" || status=$?
	spare=
	cat "$spare_log"
	rm -f "$spare_log"
	return $status
}

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# apt_install PKG...: install the Debian packages that are missing.
apt_install() {
	local pkg missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
	for pkg; do
		[ "$(dpkg-query -W -f '${db:Status-Status}' "$pkg" 2>/dev/null)" = installed ] || missing+=("$pkg")
	done
	[ ${#missing[@]} -gt 0 ] || return 0
	if [ -z "${apt_updated:-}" ]; then
		as_root "${apt[@]}" update
		apt_updated=1
	fi
	as_root "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_env NAME PKG...: make $WEFT_TOOLS/NAME hold these conda-forge packages.
conda_env() {
	local prefix=$WEFT_TOOLS/$1 verb=create
	shift
	local stamp=$prefix/.weft-packages
	if grep -qxF -- "$*" "$stamp" 2>/dev/null; then return 0; fi
	if ! command -v micromamba >/dev/null; then
		echo "micromamba is needed to install $* from conda-forge: put it on the PATH" >&2
		return 1
	fi
	if [ -d "$prefix/conda-meta" ]; then verb=install; fi
	micromamba "$verb" -q -y -p "$prefix" -c conda-forge "$@" >/dev/null
	echo "$*" >>"$stamp"
}

# modules: print the folder of each Go module in the repository.
modules() {
	git ls-files -co --exclude-standard -- go.mod '*/go.mod' | grep -v testdata/ | xargs -n1 dirname
}

# missing REASON: end a script that cannot run here, as a failure under CI=true.
missing() {
	echo "skipping $*"
	if [ "${CI:-}" = true ]; then exit 1; fi
	exit 0
}

# The release whose users' programs must keep working.
released=f5279bd

need_history() {
	if [ "$(git rev-parse --is-shallow-repository)" != false ] || ! git cat-file -e "$released^{commit}"; then
		missing "$0: needs a full clone, with commit $released (git fetch --unshallow)"
	fi
}
