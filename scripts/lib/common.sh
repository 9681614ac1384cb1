# shellcheck shell=bash
# Messages and lists. No file here sets -e or -u: sites' module and conda scripts break under them.

EXIT_MISTAKE=2
# shellcheck disable=SC2034
EXIT_RESUMABLE=75
log=/dev/null

say() {
    local line="resnet job: $*"
    printf '%s\n' "$line" >>"$log"
    printf '%s\n' "$line" >&2
}

die() {
    say "error: $*"
    exit "$EXIT_MISTAKE"
}

have() { command -v "$1" >/dev/null; }

# first_installed COMMAND...
first_installed() {
    local name
    for name; do have "$name" && echo "$name" && return; done
    return 1
}

# split_list SETTING ARRAY: split a list at blanks, heeding quotes and expanding nothing.
split_list() {
    local text=${!1}
    xargs true <<<"$text" 2>/dev/null || die "$1 has an unmatched quote; see the top of config.sh"
    mapfile -d '' -t "$2" < <(xargs --no-run-if-empty printf '%s\0' <<<"$text")
}

# need_numbers LEAST SETTING...: each is empty or a whole number. Bash would run anything else as arithmetic.
need_numbers() {
    local least=$1 name
    shift
    for name; do
        [[ -z ${!name} ]] || { [[ ${!name} =~ ^(0|[1-9][0-9]{0,8})$ ]] && ((${!name} >= least)); } ||
            die "$name=${!name}: use a whole number of at least $least"
    done
}

# Print [D-][[HH:]MM:]SS as seconds, and nothing for a word such as UNLIMITED.
in_seconds() {
    [[ $1 =~ ^(([0-9]+)-)?([0-9]+(:[0-9]+){0,2})$ ]] || return 0
    local days=${BASH_REMATCH[2]:-0} clock=${BASH_REMATCH[3]} part seconds=0
    for part in ${clock//:/ }; do seconds=$((seconds * 60 + 10#$part)); done
    echo $((10#$days * 86400 + seconds))
}

# Print the names of the variables that ranks need. Passing names keeps secrets off command lines.
variables_for_ranks() {
    local name
    for name in $(compgen -e); do
        case $name in
            RESNET_* | CONTAINER_* | OMP_* | KMP_* | TF_* | XLA_* | HOROVOD_* | NCCL_* | MPICH_* | MPIR_* | UCX_* | FI_* | \
                AWS_* | FSSPEC_* | HF_* | MLFLOW_* | WANDB_* | PYTHONUNBUFFERED | KEEP_ENV) echo "$name" ;;
            *) [[ " $KEEP_ENV " != *[[:space:]]"$name"[[:space:]]* ]] || echo "$name" ;;
        esac
    done
}
