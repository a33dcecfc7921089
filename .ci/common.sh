# Shared by the CI scripts, which run from the repository's root.

envs="${BNB_ENVS:-$PWD/target/envs}"

step() {
    echo "==> $*"
    "$@"
}

# python_env NAME REQUIREMENT...: a virtual environment in $envs/NAME.
python_env() {
    local dir="$envs/$1"
    shift
    [ -x "$dir/bin/python" ] || python3 -m venv "$dir"
    step "$dir/bin/python" -m pip install --quiet "$@"
}

# debian_packages PACKAGE...: installs those that are missing.
debian_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    step $sudo apt-get update --quiet
    step $sudo env DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet "$@"
}
