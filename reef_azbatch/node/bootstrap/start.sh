#!/bin/sh
# The first thing that a task runs. Finds or fetches the driver's version of Python, and hands over to the
# builder. With the argument "uv", finds or fetches uv and prints its path instead.

version=$REEF_BOOTSTRAP_VERSION
uv_sha256=${REEF_BOOTSTRAP_UV%% *}
# For each user, since one must not run what another can write.
cache=$AZ_BATCH_NODE_SHARED_DIR/reef-azbatch-environments-v1-$(id -u)
NO_INTERNET="If nodes have no internet, use a docker_image that has everything, with bootstrap = false."

fail() {
    printf '%s\n' "$*" >&2
    exit 70
}

has() {
    command -v "$1" >/dev/null 2>&1
}

# The link goes through a pipe, since any user of the node can read command lines.
download() {
    if has curl; then
        printf 'url = "%s"\n' "$1" | curl -q -gfsS -K - --connect-timeout 20 --speed-time 60 --retry 4 -o "$2"
    elif has wget; then
        printf '%s\n' "$1" | wget -q -i - -T 60 -t 5 -O "$2"
    elif has python3 || has "python$version"; then
        printf %s "$1" | "$(command -v python3 || command -v "python$version")" -I -c 'import sys, urllib.request as web
open(sys.argv[1], "wb").write(web.urlopen(sys.stdin.read(), timeout=60).read())' "$2"
    else
        echo "The node has none of curl, wget and python3."
        false
    fi
}

uv_from_storage() {
    [ -n "$uv_sha256" ] || { echo "The driver sent none." && false; } || return
    download "${REEF_BOOTSTRAP_UV#* }" "$1/uv.gz" || return
    sum=$(if has sha256sum; then sha256sum; else shasum -a 256; fi <"$1/uv.gz")
    [ "${sum%% *}" = "$uv_sha256" ] || { echo "It came with the wrong checksum." && false; } || return
    gzip -d "$1/uv.gz" && chmod 755 "$1/uv"
}

# Runs in a subshell, so that its lock ends with it.
fetch_uv() (
    : >reef-began
    exec 9>>"$cache/uv.lock"
    if has flock; then
        flock 9 && rm -rf "$cache"/uv.partial.*
    fi
    [ -x "$uv" ] && exit 0
    # Whoever waited for an attempt that failed would only fail in the same way.
    if [ -z "$(find "$cache/uv.failed" -newer reef-began 2>/dev/null)" ]; then
        partial=$(mktemp -d "$cache/uv.partial.XXXXXX") || exit 1
        trap 'rm -rf "$partial"' EXIT
        uv_from_storage "$partial" >"$partial/log" 2>&1 &&
            mv -f "$partial/uv" "$uv" 2>>"$partial/log" && exit 0
        sed 's|sig=[^& ]*|***|g' "$partial/log" >"$cache/uv.failed"
    fi
    cat "$cache/uv.failed" >&2
    exit 1
)

find_uv() {
    uv=$(command -v uv) && return
    uv=$cache/uv-$uv_sha256
    [ -x "$uv" ] || fetch_uv ||
        fail "The node has no uv, and could not fetch it from storage. Install it with the setting start_task."
}

is_right_python() {
    [ "$("$1" -I -S -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

find_python() {
    if python=$REEF_BOOTSTRAP_INTERPRETER; [ -n "$python" ]; then
        is_right_python "$python" && return
        fail "node_python names $python, which on this node is missing or is not the driver's Python" \
            "($version). Correct that setting, or remove it to have the right Python fetched."
    fi
    for python in "$cache/python$version" "python$version" python3; do
        is_right_python "$python" && return
    done
    find_uv
    if ! python=$("$uv" python find --system --no-project "$version" 2>/dev/null); then
        python=$(
            export UV_PYTHON_INSTALL_DIR="${UV_PYTHON_INSTALL_DIR:-$cache/pythons}"
            exec 9>>"$cache/python.lock"
            ! has flock || flock 9
            "$uv" python find --system --no-project "$version" 2>/dev/null && exit
            [ -z "$REEF_BOOTSTRAP_MIRROR" ] || export UV_PYTHON_INSTALL_MIRROR="$REEF_BOOTSTRAP_MIRROR"
            "$uv" python install --quiet --no-bin "$version" >&2 &&
                "$uv" python find --system --no-project "$version"
        ) || fail "The node has no Python $version, as the driver has, and uv could not fetch it." \
            "Set python_mirror, or install it with the setting start_task. $NO_INTERNET"
    fi
    ln -sf "$python" "$cache/python$version" 2>/dev/null
}

mkdir -p -m 700 "$cache" && [ -O "$cache" ] ||
    fail "The folder $cache could not be made, or is another user's. Check the node's disk."
if [ "$1" = uv ]; then
    find_uv
    printf %s "$uv"
else
    find_python
    exec "$python" -I -S reef-bootstrap.pyz "$cache"
fi
