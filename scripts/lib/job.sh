# shellcheck shell=bash disable=SC2154,SC2034
# The batch shell: set up the environment, start the supervisor (resnet/launch/supervisor), and run commands for it.
#
# The supervisor makes every decision. It may be in a container, where there is no srun or qsub, so it prints each
# command that it wants as a line "resnet-request WORDS", and reads the answer from its standard input.

# The requests: run, variables, start_step, poll, end_step, read_secrets, remove_secrets, and builtins such as exit.

# A requeue signals the whole job, and must not end the commands that follow it.
run() { (trap '' "${SIGNALS[@]}" && "$@"); }

variables() {
    local name
    for name in $(compgen -v); do printf '%s=%s\0' "$name" "${!name}"; done
}

# start_step PATIENCE COUNT NAME=VALUE... COMMAND...: see step.sh.
start_step() {
    setsid bash "$code/scripts/lib/step.sh" $$ "$log" "$@" >&"$output" {requests}<&- {replies}>&- &
    step=$!
}

# Prints the signals received so far, and on a second line the step's exit status, once it has one.
poll() {
    echo "$signals"
    [[ -z $step ]] || kill -0 "$step" 2>/dev/null || { wait "$step"; echo $? && step=''; }
}

end_step() { kill -ALRM "$step" 2>/dev/null; }

# read_secrets FILE: it has a line "export NAME=VALUE" for each, and only its owner can read it.
read_secrets() {
    [[ -f $1 ]] || return
    # shellcheck source=/dev/null
    source "$1"
    secret_names+=$(sed -n 's/^export \([A-Za-z0-9_]*\)=.*/ \1/p' "$1" | tr -d '\n')
}

remove_secrets() {
    rm -f -- "$job_dir/secrets"
    [[ -z $RESNET_SECRETS_FILE || -n $RESNET_SECRETS_SHARED ]] || rm -f -- "$RESNET_SECRETS_FILE"
}

serve_supervisor() {
    local line
    # In a session of its own, Ctrl-C does not reach it. It waits for a first line, so that its pipes outlive it.
    coproc {
        trap '' "${SIGNALS[@]}"
        read -r
        RESNET_CONTAINER_PATHS=$run_dir$'\n'$(realpath "$run_dir")$'\n'$PWD \
            exec setsid "${python[@]}" "$code/scripts/lib/from_snapshot.py" resnet.cli.job supervise "$@" 2>&1
    }
    supervisor=$!
    exec {requests}<&"${COPROC[0]}" {replies}>&"${COPROC[1]}" {output}>&1
    echo >&"$replies"
    while IFS= read -r -u "$requests" line; do
        if [[ $line == "resnet-request "* ]]; then
            eval "${line#* }" </dev/null >&"$replies"
            printf '\0resnet-reply %d\n' $? >&"$replies"
        elif [[ -n $line ]]; then
            log_line "$line"
        fi
    done
    wait "$supervisor"
    local status=$?
    ((status == EXIT_MISTAKE)) || { say "the supervisor ended unexpectedly, with status $status" && status=1; }
    say "the job cannot go on (exit status $status)"
    exit "$status"
}

# run_job SCHEDULER ROOT FLAG...: never returns. Job scripts of earlier releases that wait in a queue call it too.
run_job() {
    scheduler=$1 root=$(realpath "$2") signals='' step='' SIGNALS=(USR1 USR2 TERM INT HUP) SECONDS=0
    shift 2
    local name
    # shellcheck disable=SC2064
    for name in "${SIGNALS[@]}"; do trap "signals+=' $name'" "$name"; done
    trap : PIPE
    set -o pipefail
    for name in common environment run_folder; do
        # shellcheck source=/dev/null
        source "$root/scripts/lib/$name.sh"
    done
    if [[ $1 == -h || $1 == --help ]]; then
        sed -n '/^# usage/,/^$/s/^# \?//p' "$root/scripts/runit_train_${scheduler/local/mpirun}.sh"
        echo "The flags are those of: resnet train --help"
        exit 0
    fi
    identify_job
    [[ -z $RESNET_SECRETS_FILE ]] || read_secrets "$RESNET_SECRETS_FILE" ||
        die "the job's secrets are not in $RESNET_SECRETS_FILE; submit it again, from a HOME that the nodes see"
    [[ -z $task ]] || export RESNET_SECRETS_SHARED=1 # the other tasks of an array need the file too
    open_run_folder "$@"
    say "$(date '+%F %T'), job $job_id on $HOSTNAME; the log is $log"
    prepare_environment
    serve_supervisor "$scheduler" "$job_id" "$job_dir" "$@"
}
