# shellcheck shell=bash disable=SC2154,SC2034,SC2153
# No scheduler: this machine, or the hosts of a file. job.sh describes these functions.

identify_job() { job_id=$$; }
is_restart() { false; }
seconds_left() { :; }
was_cancelled() { [[ $ending ]]; }
requeue() { :; }

count_gpus() {
    if [[ -v CUDA_VISIBLE_DEVICES ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[0-9GM]'
    else
        nvidia-smi -L 2>/dev/null | grep -c '^GPU'
    fi
}

lay_out_ranks() {
    if [[ -n $HOSTFILE ]]; then
        read_hosts "$HOSTFILE"
    else
        hosts=(localhost) slots=("$(count_gpus)")
        ((slots[0])) || slots=(1)
    fi
    spread_ranks "$(total_slots)"
    threads=$THREADS # if empty, each rank takes its share of its own host
    launch_on_hosts
}
