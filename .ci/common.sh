# What .ci/run, scripts/test-matrix and scripts/build-wheels share. Source it from the repository's root.

export FSPROF_WERROR=1 FSPROF_TESTS_MUST_RUN=1
unset PYTHONDONTWRITEBYTECODE # or each of thousands of interpreters compiles the package again

# Each name is an environment. X.Y-patched has a wheel that was built on X.Y.0, in the newest X.Y.
versions=(3.11 3.13-patched 3.12 3.14-patched 3.14t 3.15)
main_version=3.13-patched # runs the tests that no version changes
torch_version=3.11        # has PyTorch and the linters
sanitized_version=3.13.0  # so that the first release is run too
work=$PWD/.cache/ci

# conda_python NAME SPEC: prints its path.
conda_python() {
    local prefix=$work/python-$1
    [ -x "$prefix/bin/python" ] || flock "$work/conda.lock" micromamba create -qy -p "$prefix" -c conda-forge "$2" >&2
    echo "$prefix/bin/python"
}

# Prints the path of a Python such as 3.13, 3.13.0 or 3.14t: pyenv's if it has one, else conda-forge's.
# X.Y-patched is always conda-forge's newest.
find_python() {
    local pyenv=${PYENV_ROOT:-$HOME/.pyenv}/versions found
    for found in "$pyenv/$1"/bin/python "$pyenv/$1".*[0-9]/bin/python; do
        [ -x "$found" ] && echo "$found" && return
    done
    if [[ $1 == *[0-9]t ]]; then
        conda_python "$1" "python-freethreading=${1%t}"
    else
        conda_python "$1" "python=${1%-*}"
    fi
}

log_of() { echo "$work/logs/${1//[^[:alnum:].]/-}.log"; }

# Runs the stage with these words into its log, and prints one line about it.
run_stage() {
    local log TIMEFORMAT='%0R s, CPU %0U + %0S s' took
    log=$(log_of "$1")
    # shellcheck disable=SC2086 # a stage is several words
    if took=$({ time .ci/stage $1 </dev/null >"$log" 2>&1; } 2>&1); then
        printf 'ok: %s (%s)\n%s\n' "$1" "$took" "$(tail -n 1 "$log" | cut -c 1-200)" | grep .
    else
        echo "FAILED: $1 ($took)"
        echo "$1" >>"$work/logs/failed"
    fi
}

# run_stages AT_ONCE STAGE...: runs them all. If any failed, it exits with the end of their logs.
run_stages() {
    local at_once=$1 stage
    shift
    mkdir -p "$work/logs"
    : >"$work/logs/failed"
    export work
    export -f log_of run_stage
    printf '%s\n' "$@" | xargs -d '\n' -n 1 -P "$at_once" bash -c 'run_stage "$1"' -
    [ -s "$work/logs/failed" ] || return 0
    while read -r stage; do
        printf '\n== The log of %s\n' "$stage"
        tail -n 300 "$(log_of "$stage")"
    done <"$work/logs/failed"
    while read -r stage; do
        printf '\n== FAILED: .ci/stage %s (log: %s)\n' "$stage" "$(log_of "$stage")"
        tail -n 12 "$(log_of "$stage")"
    done <"$work/logs/failed"
    exit 1
}

set_up() {
    run_stages 1 compilers
    run_stages "$(($(nproc) + 2))" tools "${versions[@]/#/environment }"
}
