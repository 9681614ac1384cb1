# shellcheck shell=bash disable=SC2154,SC2034
# The life of a job: snapshot, plan, stage, check, train, and then finish, retry or requeue.
#
# scripts/lib/SCHEDULER.sh supplies:
#   identify_job         sets job_id
#   is_restart           true if the scheduler has run this job before
#   seconds_left         prints what remains of the allocation, if it has an end
#   lay_out_ranks        sets hosts, ranks, threads, and the commands `launch` and `launch_per_node`
#   was_cancelled        true if the job is to end for good, after a stop
#   requeue [HOST]       has the job run again, without HOST; exits, or returns if it cannot

MAX_FRUITLESS_REQUEUES=3
OUR_STOP="written by the job script"

on_signal() {
    # A second Ctrl-C quits at once.
    [[ $1 == INT && $ending && $supervisor ]] && kill -ALRM "$supervisor" 2>/dev/null
    [[ $1 == USR1 || $1 == USR2 && $scheduler != sge ]] || ending=$1
    stopping=1
}

# supervised COMMAND...: run it with its output in the log, and pass on a request to stop.
supervised() {
    : >"$job_dir/last-output"
    setsid bash "$code/scripts/lib/supervise.sh" $$ "$log" "$job_dir/last-output" "$@" &
    supervisor=$!
    while kill -0 "$supervisor" 2>/dev/null; do
        # A file reaches the trainer under every launcher and container, and cannot kill a rank that is starting.
        if [[ $stopping && $training ]]; then
            [[ -e $model_dir/STOP ]] || echo "$OUR_STOP" >"$model_dir/STOP"
        elif [[ $ending ]]; then
            kill -ALRM "$supervisor" 2>/dev/null
        fi
        sleep 0.5
    done
    wait "$supervisor"
    local status=$?
    supervisor=''
    return "$status"
}

remove_our_stop_file() { ! grep -qsxF "$OUR_STOP" "$model_dir/STOP" || rm -f "$model_dir/STOP"; }

# Sets the variables of resnet/launch/plan.py: flags, model_dir, inputs and others.
plan() {
    local flag previous
    show_in_container "$run_dir" "$PWD"
    for flag; do
        [[ $flag =~ ^--?(config|flagfile)=(.+) ]] && show_in_container "${BASH_REMATCH[2]}"
        [[ $previous =~ ^--?(config|flagfile)$ ]] && show_in_container "$flag"
        previous=$flag
    done
    supervised "${python_module[@]}" resnet.cli.job_plan "$job_dir" "$DATA_DIR" "$run_dir/checkpoints" \
        "$LOCAL_SCRATCH" "$RESNET_INPUTS" --config=ml-images "$@" || return
    # shellcheck source=/dev/null
    source "$job_dir/plan.sh"
    mkdir -p -- "${outputs[@]}" 2>/dev/null || die "cannot create ${outputs[*]}; name a folder of yours"
    show_in_container "${outputs[@]}" "${paths[@]}"
}

stage_and_check() {
    if [[ -n $inputs ]]; then
        local stage=("${python_module[@]}" resnet stage "--inputs=$inputs" "--root=$stage_root")
        # A container can bind only folders that exist.
        [[ -z $CONTAINER_IMAGE ]] || supervised "${launch_per_node[@]}" mkdir -p -m 700 -- "${stage_folders[@]}" || return
        supervised "${launch_per_node[@]}" "${stage[@]}" || return
    fi
    supervised "${python_module[@]}" resnet train "${flags[@]}" --check_only
}

# Print the trainer's --time_limit: the user's own, or less if the allocation ends sooner.
time_limit_flag() {
    local limit=$own_time_limit left
    if [[ -n $deadline ]]; then
        left=$((deadline - margin - SECONDS))
        ((left >= 1)) || left=1
        [[ -n $limit ]] && ((limit < left)) || limit=$left
    fi
    printf '%s\n' "--time_limit=$limit"
}

train() {
    local training=1
    remove_our_stop_file
    local launcher=${launch:+ with ${launch##*/}${MPI_PLUGIN:+ --mpi=$MPI_PLUGIN}}
    say "starting $ranks rank(s)${threads:+ of $threads thread(s)} on ${#hosts[@]} node(s)$launcher"
    supervised "${launch[@]}" "${python_module[@]}" resnet train "${flags[@]}" "$(time_limit_flag)"
    local status=$?
    remove_our_stop_file
    return "$status"
}

# One try. A launcher kills the other ranks when one exits, and may report that in place of the trainer's status.
attempt() {
    local status
    : >"$job_dir/stop-reason"
    stage_and_check && {
        [[ $stopping ]] && return "$EXIT_RESUMABLE"
        train
    }
    status=$?
    ((status == 0)) && return 0
    [[ -s $job_dir/stop-reason ]] && return "$EXIT_RESUMABLE"
    grep -qaE 'resnet(: | job: )(rank [0-9]+ on [^ ]+ )?error: ' "$job_dir/last-output" && return "$EXIT_MISTAKE"
    return "$status"
}

# Print the host of the first rank that failed by itself or froze; else of the first that the launcher saw die.
blamed_host() {
    local name host output=$job_dir/last-output
    name=$({
        sed -nE -e '/failed: .*(Horovod|MPI_)/d' -e 's/.*resnet: rank [0-9]+ on ([^ ]+) (failed|is frozen).*/\1/p' "$output"
        sed -nE -e '/Exited with exit code/d' -e 's/^srun: error: ([^ :]+): tasks? [0-9,-]+: .*/\1/p' \
            -e 's/.*noticed that process rank [0-9]+ with PID [0-9]+ on node ([^ ]+).*/\1/p' "$output"
    } | sed -n 1p)
    for host in "${hosts[@]}"; do
        [[ ${host%%.*} == "${name%%.*}" ]] && echo "$host" && return
    done
}

finish() {
    unlink_job_folder
    say "$2 (exit status $1)"
    exit "$1"
}

after_stop() {
    was_cancelled && finish "$1" "stopped; start it again to resume"
    [[ $stopping || $(<"$job_dir/stop-reason") != stop_file* ]] || finish "$1" "stopped by the STOP file; start it again to resume"
    local mark
    mark="requeued at $(newest_checkpoint)"
    (($(count "$mark") < MAX_FRUITLESS_REQUEUES)) ||
        finish "$1" "no new checkpoint in $MAX_FRUITLESS_REQUEUES allocations; ask for a longer time limit"
    note "$mark"
    requeue
    finish "$1" "stopped; start it again to resume"
}

after_crash() {
    local host crashes
    note crash
    crashes=$(count crash) host=$(blamed_host)
    ((crashes <= MAX_RETRIES)) || finish "$1" "crashed $crashes time(s); giving up"
    say "crashed with status $1${host:+ on $host}; retry $crashes of $MAX_RETRIES"
    if [[ -n $host ]]; then
        note "blamed $host"
        if ((BLAME_LIMIT && $(count "blamed $host") >= BLAME_LIMIT)); then
            requeue "$host"
            say "cannot do without $host here, so the next try uses it again"
        fi
    fi
    # The next try keeps this allocation: the wait for another may take days.
    local end=$((SECONDS + RETRY_SECONDS))
    while [[ ! $stopping ]] && ((SECONDS < end)); do sleep 0.5; done
}

set_deadline() {
    local left
    if [[ -n $JOB_SECONDS ]]; then left=$((JOB_SECONDS - SECONDS)); else left=$(seconds_left); fi
    [[ -n $left ]] || return 0
    deadline=$((SECONDS + left)) margin=$((SAVE_SECONDS < left / 4 ? SAVE_SECONDS : left / 4))
}

is_out_of_time() { [[ -n $deadline ]] && ((SECONDS >= deadline - margin)); }

# run_job SCHEDULER ROOT FLAG...: never returns.
run_job() {
    scheduler=$1 root=$(realpath "$2")
    shift 2
    stopping='' ending='' supervisor='' training='' deadline='' SECONDS=0
    local name status
    # shellcheck disable=SC2064
    for name in USR1 USR2 TERM INT HUP; do trap "on_signal $name" "$name"; done
    set -o pipefail
    for name in common environment run_folder hosts "$scheduler"; do
        # shellcheck source=/dev/null
        source "$root/scripts/lib/$name.sh"
    done
    if [[ $1 == -h || $1 == --help ]]; then
        sed -n '/^# usage/,/^$/s/^# \?//p' "$root/scripts/runit_train_${scheduler/local/mpirun}.sh"
        echo "The flags are those of: resnet train --help"
        exit 0
    fi

    identify_job
    open_run_folder "$@"
    say "$(date '+%F %T'), job $job_id on $HOSTNAME; the log is $log"
    set_deadline
    prepare_environment
    plan "$@" || finish $? "the job cannot start"
    export RESNET_STOP_REASON_FILE=$job_dir/stop-reason
    lay_out_ranks
    while true; do
        attempt
        status=$?
        ((status == 0)) && finish 0 "training is finished; the checkpoints are in $model_dir"
        ((status == EXIT_MISTAKE)) && finish "$status" "correct the mistake above; a retry would not help"
        ((status == EXIT_RESUMABLE)) || [[ $ending ]] && after_stop "$status"
        was_cancelled && finish "$status" "cancelled"
        after_crash "$status"
        [[ $stopping ]] || is_out_of_time && after_stop "$status"
    done
}
