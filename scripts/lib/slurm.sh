# shellcheck shell=bash disable=SC2154,SC2034,SC2153
# Slurm. job.sh describes these functions.

identify_job() {
    job_id=$SLURM_JOB_ID
    [[ -n $job_id ]] || die "this is not a Slurm job; use sbatch, or scripts/runit_train_mpirun.sh"
}

is_restart() { ((${SLURM_RESTART_COUNT:-0} > 0)); }
job_field() { squeue --noheader --states=all --jobs="$job_id" --format="$1" 2>/dev/null | sed 's/^(null)$//;q'; }
seconds_left() { in_seconds "$(job_field %L)"; }

# Print Slurm's "4(x2),8" as one number a line.
each_node() {
    local part i
    for part in ${1//,/ }; do
        [[ $part =~ ^([0-9]+)(\(x([0-9]+)\))?$ ]] || continue
        for ((i = 0; i < ${BASH_REMATCH[3]:-1}; i++)); do echo "${BASH_REMATCH[1]}"; done
    done
}

# With the wrong plugin every rank becomes a world of one.
choose_mpi_plugin() {
    local library offered wanted
    library=$("${python[@]}" -c 'import mpi4py; mpi4py.rc.initialize = False
from mpi4py import MPI; print(MPI.Get_library_version().strip("\0"))' 2>/dev/null)
    offered=$(srun --mpi=list 2>&1)
    case ${library,,} in
        *"open mpi"*) wanted=pmix ;;
        *"cray mpich"*) wanted=default ;; # Cray's PMI is set up by the site
        *mpi* | *mvapich*) wanted=pmi2 ;;
        *)
            ((ranks == 1)) || die "mpi4py finds no MPI library; add its module to MODULES_LOAD"
            wanted=none
            ;;
    esac
    if [[ $wanted == default || $offered == *"$wanted"* ]]; then
        MPI_PLUGIN=$wanted
    else
        say "this srun has no $wanted plugin, which the MPI library needs; using mpirun"
        LAUNCHER=mpirun
    fi
}

lay_out_ranks() {
    local cpus tasks i share least=''
    mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    mapfile -t cpus < <(each_node "$SLURM_JOB_CPUS_PER_NODE")
    mapfile -t tasks < <(each_node "$SLURM_TASKS_PER_NODE")
    local per_node=${RANKS_PER_NODE:-$((${SLURM_GPUS_ON_NODE:-0} > 0 ? SLURM_GPUS_ON_NODE : 1))} layout=()
    if [[ -z $SLURM_NTASKS$SLURM_NTASKS_PER_NODE ]]; then # sbatch was not told how many
        for i in "${!hosts[@]}"; do tasks[i]=$per_node; done
        layout=("--ntasks-per-node=$per_node")
    fi
    ranks=0
    for i in "${!hosts[@]}"; do
        ranks=$((ranks + tasks[i])) share=$((cpus[i] / tasks[i]))
        [[ -n $least ]] && ((least <= share)) || least=$share
    done
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    share=$least
    [[ -n $SLURM_CPUS_PER_TASK ]] && ((SLURM_CPUS_PER_TASK <= least)) && share=$SLURM_CPUS_PER_TASK
    ((share)) || { share=1 && layout+=(--overcommit); }
    threads=${THREADS:-$share}
    ((share > 1)) || say "each rank has one CPU; for more, give sbatch --exclusive or --cpus-per-task"
    export SLURM_CPUS_PER_TASK=$share OMP_NUM_THREADS=$threads
    export SLURM_EXPORT_ENV=ALL # after `sbatch --export=NAME`, srun would drop the modules' variables

    [[ -n $MPI_PLUGIN || ${LAUNCHER:-srun} != srun ]] || choose_mpi_plugin
    if [[ ${LAUNCHER:-srun} != srun ]]; then
        host_ranks=("${tasks[@]}")
        launch_on_hosts
        return
    fi
    local srun=(srun --label --kill-on-bad-exit=1 "--nodes=${#hosts[@]}")
    launch=("${srun[@]}" "--ntasks=$ranks" "${layout[@]}" "--cpus-per-task=$share")
    [[ $MPI_PLUGIN == default ]] || launch+=("--mpi=$MPI_PLUGIN")
    launch+=("${launcher_args[@]}")
    launch_per_node=(env -u SLURM_NTASKS_PER_GPU "${srun[@]}" "--ntasks=${#hosts[@]}" --ntasks-per-node=1 --mpi=none)
}

# scancel, preemption and the time limit all arrive as TERM. Slurm requeues a preempted job by itself.
was_cancelled() {
    [[ $(job_field %r) == TimeLimit ]] && return 1
    [[ $ending || $(job_field %T) =~ ^(COMPLETING|CANCELLED)$ ]]
}

# Slurm accepts an exclusion that leaves too few nodes, and the job then waits for ever.
can_run_without() {
    local option value options=("--nodes=${#hosts[@]}" "--exclude=$1")
    for option in partition=%P account=%a qos=%q constraint=%f reservation=%v time=%l; do
        value=$(job_field "${option#*=}")
        [[ -z $value ]] || options+=("--${option%=*}=$value")
    done
    ((${SLURM_GPUS_ON_NODE:-0} == 0)) || options+=("--gres=gpu:$SLURM_GPUS_ON_NODE")
    [[ -z $(job_field %n) ]] || options+=("--nodelist=$(job_field %n)")
    sbatch --test-only "${options[@]}" --wrap=true >/dev/null 2>&1
}

requeue() {
    local excluded='' tries
    if [[ -n $1 ]]; then
        excluded=$(job_field %x)
        excluded=${excluded:+$excluded,}$1
        can_run_without "$excluded" || return
    fi
    say "requeueing${1:+ without $1}"
    trap '' TERM # requeueing ends this script, and only a pending job takes new exclusions
    for tries in 1 2 3; do
        if scontrol requeue "$job_id"; then
            [[ -z $excluded ]] || scontrol update "JobId=$job_id" "ExcNodeList=$excluded"
            exit "$EXIT_RESUMABLE"
        fi
        sleep $((tries * 2))
    done
    trap 'on_signal TERM' TERM
    say "Slurm refused to requeue this job"
}
