# shellcheck shell=bash disable=SC2154,SC2034
# The run folder: train.log, checkpoints/, and in jobs/ a folder for each job with its code and counters.

recipe_name() {
    local name=ml-images previous flag
    for flag; do
        [[ $flag =~ ^--?config=(.*) ]] && name=${BASH_REMATCH[1]}
        [[ $previous =~ ^--?config$ ]] && name=$flag
        previous=$flag
    done
    name=${name##*/}
    name=${name%.yaml}
    name=${name%.yml}
    printf '%s\n' "${name:-${RESNET_RECIPE_NAME:-resnet}}"
}

take_snapshot() {
    local package=$root/resnet
    [[ -d $package ]] || package=$root/.. # an installed package keeps the scripts in resnet/_site
    mkdir -p "$code.partial/resnet" &&
        (cd "$package" && tar -c --exclude=__pycache__ --exclude=_site .) | (cd "$code.partial/resnet" && tar -x) &&
        cp -RL "$root/scripts" "$root/config.sh" "$code.partial" &&
        cp "$site_config" "$job_dir/config.sh" &&
        printf '%s\n' "$root" >"$job_dir/origin" &&
        mv "$code.partial" "$code"
}

# A requeued job finds its folder through this link, even if config.sh names another run by then.
link_job_folder() {
    [[ $scheduler == slurm || $scheduler == sge ]] || return 0
    { mkdir -p .resnet-jobs && echo '*' >.resnet-jobs/.gitignore && ln -sfn "$job_dir" "$job_link"; } 2>/dev/null
}

unlink_job_folder() { [[ ! -L $job_link ]] || rm -f "$job_link"; }

# Sets run_dir, job_dir, code, origin and log.
open_run_folder() {
    job_link=.resnet-jobs/$scheduler-$job_id
    if [[ -f $root/../origin && ${root##*/} == code ]]; then # this is a snapshot
        job_dir=${root%/*} code=$root site_config=${root%/*}/config.sh
        run_dir=${job_dir%/jobs/*} origin=$(<"$job_dir/origin")
        log=$run_dir/train.log
        read_site_settings
        return
    fi
    site_config=${RESNET_CONFIG:-$root/config.sh} origin=$root
    read_site_settings
    run_dir=$(realpath -ms -- "$SCRATCH/${RUN_NAME:-$(recipe_name "$@")}")
    if is_restart; then # without the link: the job's starting folder is read-only
        local earlier=("$run_dir"/jobs/*-"$scheduler-$job_id"/code)
        [[ ! -d ${earlier[-1]} ]] || RESNET_ROOT=${earlier[-1]} exec bash "${earlier[-1]}/scripts/runit_train_$scheduler.sh"
    fi
    job_dir=$run_dir/jobs/$(date -u +%Y%m%d-%H%M%S)-$scheduler-$job_id
    code=$job_dir/code
    mkdir -p "$job_dir" 2>/dev/null || die "cannot write in $run_dir; set SCRATCH to a folder of yours"
    log=$run_dir/train.log
    take_snapshot || die "cannot copy the code to $code; make room there, or change SCRATCH"
    link_job_folder
}

# note EVENT, and count EVENT: the job's memory across requeues.
note() { printf '%s\n' "$1" >>"$job_dir/events"; }
count() { grep -scxF -- "$1" "$job_dir/events" || [[ -f $job_dir/events ]] || echo 0; }

newest_checkpoint() {
    local files=("$model_dir"/step-*.safetensors)
    printf '%s\n' "${files[-1]##*/}"
}
