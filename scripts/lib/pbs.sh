# shellcheck shell=bash disable=SC2154,SC2034,SC2153
# PBS Professional, OpenPBS and Torque. job.sh describes these functions.

identify_job() {
    job_id=$PBS_JOBID
    [[ -n $job_id ]] || die "this is not a PBS job; use qsub, or scripts/runit_train_mpirun.sh"
}

is_restart() { false; } # a successor is a new job that starts from the snapshot
was_cancelled() { [[ $ending ]]; }

# `qstat -f` folds long values onto lines that start with a tab.
job_attribute() { qstat -f "$job_id" 2>/dev/null | sed -z 's/\n\t//g' | sed -n "s/^ *$1 = //p"; }

seconds_left() {
    local limit=${PBS_WALLTIME:-$(job_attribute Resource_List.walltime)}
    limit=$(in_seconds "$limit")
    [[ -z $limit ]] || echo $((limit - SECONDS))
}

# The node file has a line for each rank (mpiprocs) or, under Torque, for each core (ppn).
lay_out_ranks() {
    read_hosts "$PBS_NODEFILE"
    spread_ranks "$(total_slots)"
    threads=$THREADS
    if [[ -z $threads && $(job_attribute Resource_List.select) =~ ncpus=([0-9]+) ]]; then
        threads=$((BASH_REMATCH[1] > host_ranks[0] ? BASH_REMATCH[1] / host_ranks[0] : 1))
    fi
    threads=${threads:-$(slots_per_rank)}
    LAUNCHER=${LAUNCHER:-$(first_installed aprun mpiexec)}
    launch_on_hosts
}

# Only operators may qrerun, so submit a successor with this job's resources.
requeue() {
    [[ -z $1 ]] || return # PBS has no way to exclude a node
    local entry value successor options=(-V -j oe -S /bin/bash -W "depend=afterany:$job_id")
    for entry in -N:Job_Name -q:queue -A:Account_Name -P:project -M:Mail_Users -m:Mail_Points -p:Priority; do
        value=$(job_attribute "${entry#*:}")
        [[ -z $value ]] || options+=("${entry%%:*}" "$value")
    done
    local resources=(select place walltime filesystems)
    [[ -n $(job_attribute Resource_List.select) ]] || resources=(nodes mem walltime)
    for entry in "${resources[@]}"; do
        value=$(job_attribute "Resource_List.$entry")
        [[ -z $value ]] || options+=(-l "$entry=$value")
    done
    [[ ${options[*]} =~ (select|nodes)= ]] || { say "qstat does not tell this job's size" && return; }
    successor=$(printf 'RESNET_ROOT=%q exec bash %q\n' "$code" "$code/scripts/runit_train_pbs.sh" | qsub "${options[@]}") ||
        return
    say "job $successor will go on from here"
    exit "$EXIT_RESUMABLE"
}
