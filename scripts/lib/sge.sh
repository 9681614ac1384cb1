# shellcheck shell=bash disable=SC2154,SC2034,SC2153
# Grid Engine. job.sh describes these functions.

RESCHEDULE=99 # the exit status that puts a job back in the queue

identify_job() {
    job_id=$JOB_ID
    [[ -n $job_id ]] || die "this is not a Grid Engine job; use qsub, or scripts/runit_train_mpirun.sh"
    PATH+=:$SGE_BINARY_PATH
}

is_restart() { [[ ${RESTARTED:-0} != 0 ]]; }
hard_resources() { qstat -j "$job_id" 2>/dev/null | sed -n 's/^hard[ _]resource_list: *//p'; }

seconds_left() {
    local limit
    limit=$(in_seconds "$(hard_resources | tr , '\n' | sed -n 's/^h_rt=//p')")
    [[ -n $limit ]] || limit=$(in_seconds "$(qconf -sq "$QUEUE" 2>/dev/null | sed -n 's/^h_rt *//p')")
    [[ -z $limit ]] || echo $((limit - SECONDS))
}

# Ranks follow the slots, not the hosts: the next allocation may spread the same slots over other hosts.
lay_out_ranks() {
    hosts=("$HOSTNAME") slots=("${NSLOTS:-1}")
    [[ -z $PE_HOSTFILE ]] || read_hosts "$PE_HOSTFILE"
    local fitting=$(($(total_slots) / ${THREADS:-1}))
    spread_ranks $((fitting > 1 ? fitting : 1))
    threads=${THREADS:-$(slots_per_rank)}
    launch_on_hosts
}

# With -notify, USR2 announces the kill, whether it comes from qdel or from the time limit.
was_cancelled() { [[ $ending ]]; }

exclude_host() {
    local resource others=() pattern="!$1"
    (($(qhost -q 2>/dev/null | grep -c '^[A-Za-z0-9]') - 2 - $(count excluded) > ${#hosts[@]})) || return
    while IFS= read -r resource; do
        case $resource in
            h=* | hostname=*) pattern="(${resource#*=})&!$1" ;;
            ?*) others+=(-l "$resource") ;;
        esac
    done < <(hard_resources | tr , '\n')
    qalter "${others[@]}" -l "hostname=$pattern" "$job_id" && note excluded
}

requeue() {
    [[ -z $1 ]] || exclude_host "$1" || return
    say "rescheduling${1:+ without $1}"
    exit "$RESCHEDULE"
}
