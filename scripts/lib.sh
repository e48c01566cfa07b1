# shellcheck shell=bash
# Set-up that the scripts share. Source it: it moves to the repository's root, and each `need_…`
# function installs what is missing, where it can into the ignored .tools/, and puts it on PATH.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TOOLS=$PWD/.tools
# The last release, which upgrades are tested from.
# shellcheck disable=SC2034
RELEASE=09677b89013b4c12ef85526047b8ff367b1b4151

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

have_all() {
    local program
    for program; do have "$program" || return; done
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_install() {
    say "installing $* with apt-get"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

# need FOLDER "PROGRAMS" "CONDA PACKAGES" "APT PACKAGES" "BREW PACKAGES"
# Programs on PATH are used as they are. Conda packages go into .tools/FOLDER, with no root.
need() {
    local prefix=$TOOLS/$1 programs conda apt brew installer
    read -ra programs <<<"$2"
    read -ra conda <<<"$3"
    read -ra apt <<<"$4"
    read -ra brew <<<"$5"
    have_all "${programs[@]}" && return
    PATH=$prefix/bin:$PATH
    have_all "${programs[@]}" && return

    if installer=$(command -v micromamba || command -v conda); then
        say "installing ${conda[*]} from conda-forge into $prefix"
        "$installer" create --yes --quiet --prefix "$prefix" \
            --override-channels --channel conda-forge "${conda[@]}" >&2
    elif have apt-get; then
        apt_install "${apt[@]}"
    elif have brew; then
        say "installing ${brew[*]} with brew"
        brew install "${brew[@]}"
        PATH=$(brew --prefix)/sbin:$(brew --prefix erlang)/bin:$PATH
    else
        die "install ${programs[*]}, or one of micromamba, conda, apt-get and brew to do it"
    fi
}

need_servers() {
    # Debian's /usr/sbin/rabbitmq-server only runs the system's broker. The real scripts are here.
    PATH=/usr/lib/rabbitmq/bin:$PATH
    need servers "rabbitmq-server epmd redis-server" \
        "rabbitmq-server redis-server" "rabbitmq-server redis-server" "rabbitmq redis"
}

# Its package also has a program named redis-server, which must not hide the real one. So it gets
# a folder of its own, at the end of PATH.
need_valkey() {
    local path=$PATH
    need valkey valkey-server valkey-server valkey-server valkey
    PATH=$path:$(dirname "$(command -v valkey-server)")
}

need_postgres() {
    local debian
    # As root it runs as the user nobody, who may not be able to reach .tools/.
    if ((EUID == 0)) && have apt-get && ! have initdb && [[ ! -d /usr/lib/postgresql ]]; then
        apt_install postgresql
    fi
    # Debian keeps these programs off PATH.
    for debian in /usr/lib/postgresql/*/bin; do have initdb || PATH=$debian:$PATH; done
    need postgres "initdb postgres" postgresql postgresql postgresql
    for debian in /usr/lib/postgresql/*/bin; do have initdb || PATH=$debian:$PATH; done
}

# conda-forge has none.
need_pgbouncer() {
    PATH=$PATH:/usr/sbin
    have pgbouncer && return
    if have apt-get; then apt_install pgbouncer; else brew install pgbouncer; fi
}

# A virtual environment with tests/requirements.txt, from which the `rig` package can be imported.
need_python() {
    local venv=$TOOLS/venv
    if ! cmp -s tests/requirements.txt "$venv/requirements.txt"; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            die "these scripts need Python 3.11 or later as python3"
        say "installing Python packages into $venv"
        python3 -m venv "$venv" || die "cannot make a virtual environment: install python3-venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt
        cp tests/requirements.txt "$venv/requirements.txt"
    fi
    PATH=$venv/bin:$PATH
    export PYTHONPATH=$PWD/tests
}

# install_packages WHAT REQUIREMENTS FOLDER
install_packages() {
    cmp -s "$2" "$3/requirements.txt" && return
    say "installing $1 into $3"
    rm -rf "$3"
    pip install --quiet --disable-pip-version-check --no-deps --target "$3" -r "$2"
    cp "$2" "$3/requirements.txt"
}

# Celery, Dramatiq and Django, and our own package. They stand beside the virtual environment, so
# that scripts/test never depends on them.
need_peers() {
    install_packages "Celery, Dramatiq and Django" tests/interop/requirements.txt "$TOOLS/peers"
    PYTHONPATH=$PYTHONPATH:$PWD/python:$TOOLS/peers
}

# The oldest Celery that the package supports. Put this folder first in PYTHONPATH to use it.
need_oldest_celery() {
    OLDEST_CELERY=$TOOLS/oldest-celery
    install_packages "the oldest Celery" tests/interop/oldest-celery.txt "$OLDEST_CELERY"
}

# install_node_packages FOLDER
install_node_packages() {
    cmp -s "$1/package-lock.json" "$1/node_modules/installed-lock.json" && return
    say "installing Node packages into $1/node_modules"
    (cd "$1" && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error >&2)
    cp "$1/package-lock.json" "$1/node_modules/installed-lock.json"
}

# Node, the tools and peers of node/package-lock.json, and a fresh build of our own package.
need_node() {
    need node "node npm" nodejs "nodejs npm" node
    node -e 'process.exit(process.features.require_module ? 0 : 1)' ||
        die "these scripts need Node 20.19, 22.12 or later"
    install_node_packages node
    node node/build.js
}

# The oldest NestJS that the package supports.
need_oldest_nestjs() {
    install_node_packages tests/interop/node_apps/oldest-nestjs
}

# Builds the debug binaries, and tells the rig where they are. A LEASEHOLD_BIN that is set stays.
need_binaries() {
    say "building"
    cargo build --locked --bins --examples
    local debug=${CARGO_TARGET_DIR:-target}/debug
    export LEASEHOLD_BIN=${LEASEHOLD_BIN:-$debug/leasehold}
    export LEASEHOLD_EXAMPLES=${LEASEHOLD_EXAMPLES:-$debug/examples}
}
