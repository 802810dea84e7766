# shellcheck shell=bash disable=SC2034  # The launchers use what is set here.
# Sourced by each launcher, to read its words: [TOOL_OPTIONS --] RECIPE [FLAGS].

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=${PYTHON:-python3}

refuse() {
    printf 'error: %s\n' "$1" >&2
    exit 2
}

require_program() {
    command -v -- "$1" >/dev/null || refuse "$1 is not on PATH. $2"
}

require_python() {
    require_program "$python" "Activate megatron_ext's environment, or set PYTHON."
}

# The comment at the top of the launcher.
usage() {
    sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0"
}

# Sets `options`, for the tool that starts the processes, and `train`, for Python.
read_words() {
    if [[ ${1-} == -h || ${1-} == --help ]]; then
        usage
        exit 0
    fi
    options=()
    if [[ ${1-} == -* ]]; then
        while (($#)) && [[ $1 != -- ]]; do
            options+=("$1")
            shift
        done
        shift || true
    fi
    if [[ -z ${1-} || $1 == -* ]]; then
        refuse "name a recipe or a YAML file: first, or after the options and --."$'\n'"$(usage)"
    fi
    train=("$root/pretrain_gpt.py" --config "$@")
}

refuse_lone_colon() {
    local word
    for word in "${train[@]}"; do
        [[ $word != : ]] || refuse "$1 would start a second program at ':'. Write it as --flag=:"
    done
}
