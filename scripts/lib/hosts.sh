# shellcheck shell=bash disable=SC2154,SC2034
# Launchers that are told their hosts: Open MPI's mpirun, MPICH's and Intel's mpiexec, Cray's aprun and PALS.

# read_hosts FILE: set `hosts` and `slots` from lines such as "HOST", "HOST slots=4", "HOST:4" or "HOST 4 ...".
read_hosts() {
    [[ -f $1 && -r $1 ]] || die "cannot read the host file $1"
    local line name count number=0
    local -A index=()
    local form='^[[:space:]]*([A-Za-z0-9_][A-Za-z0-9_.@-]*)((:|[[:space:]]+(slots *= *)?)([1-9][0-9]{0,4}))?([[:space:]].*)?$'
    hosts=() slots=()
    while IFS= read -r line || [[ -n $line ]]; do
        number=$((number + 1)) line=${line#$'\xef\xbb\xbf'}
        line=${line%%#*}
        [[ $line == *[![:space:]]* ]] || continue
        [[ $line =~ $form ]] && name=${BASH_REMATCH[1]} count=${BASH_REMATCH[5]} &&
            [[ -n $count || ${BASH_REMATCH[6]} != *[![:space:]]* ]] ||
            die "$1, line $number: write HOST, HOST slots=N or HOST:N, in UTF-8"
        [[ -n ${index[$name]} ]] || { index[$name]=${#hosts[@]} && hosts+=("$name"); }
        slots[${index[$name]}]=$((${slots[${index[$name]}]:-0} + ${count:-1}))
    done <"$1"
    ((${#hosts[@]})) || die "the host file $1 names no host"
}

total_slots() {
    local IFS=+
    echo $((${slots[*]}))
}

# spread_ranks DEFAULT_TOTAL: set ranks and host_ranks, in proportion to the slots. Idle hosts are dropped.
spread_ranks() {
    local i total before=0 placed=0 upto kept_hosts=() kept_slots=()
    ranks=${RANKS:-$1} total=$(total_slots) host_ranks=()
    [[ -n $RANKS || -z $RANKS_PER_NODE ]] || ranks=$((RANKS_PER_NODE * ${#hosts[@]}))
    for i in "${!hosts[@]}"; do
        before=$((before + slots[i])) upto=$(((before * ranks + total - 1) / total))
        [[ -n $RANKS || -z $RANKS_PER_NODE ]] || upto=$((placed + RANKS_PER_NODE))
        ((upto > placed)) && kept_hosts+=("${hosts[i]}") kept_slots+=("${slots[i]}") host_ranks+=($((upto - placed)))
        placed=$upto
    done
    hosts=("${kept_hosts[@]}") slots=("${kept_slots[@]}")
}

# Print the fewest slots that any rank has to itself, at least 1.
slots_per_rank() {
    local i share least=''
    for i in "${!hosts[@]}"; do
        share=$((slots[i] / host_ranks[i]))
        [[ -n $least ]] && ((least <= share)) || least=$share
    done
    echo $((least > 1 ? least : 1))
}

# launcher_command PROGRAM KIND COUNT...: set `command` to start COUNT ranks on each host.
launcher_command() {
    local program=$1 kind=$2 counts=("${@:3}") i name total=0 list=''
    for i in "${!hosts[@]}"; do total=$((total + counts[i])) list+=,${hosts[i]}:${counts[i]}; done
    export RESNET_WORLD_SIZE=$total # aprun and PALS do not tell the ranks how many they are
    case $kind in
        aprun) command=("$program" -n "$total" -N "${counts[0]}" -d "${threads:-1}" -cc none) ;;
        pals) command=("$program" -n "$total" --ppn "${counts[0]}" --depth "${threads:-1}" --cpu-bind depth --label) ;;
        hydra) command=("$program" -n "$total" -hosts "${list#,}" -prepend-rank -genvall) ;;
        openmpi)
            # Without --host, a build that does not know the scheduler puts every rank on the first node.
            command=("$program" -np "$total" --host "${list#,}" --oversubscribe --bind-to none --tag-output)
            ((EUID)) || command+=(--allow-run-as-root)
            for name in PATH ${LD_LIBRARY_PATH:+LD_LIBRARY_PATH} $(variables_for_ranks); do command+=(-x "$name"); done
            ;;
    esac
}

launch_on_hosts() {
    local program kind command ones=("${hosts[@]/*/1}")
    launch=() launch_per_node=()
    [[ -z $threads ]] || export OMP_NUM_THREADS=$threads
    [[ $scheduler == local && -z $HOSTFILE && $ranks == 1 && -z $LAUNCHER ]] && return
    program=$(command -v "${LAUNCHER:-$(first_installed mpirun mpiexec)}") ||
        die "${LAUNCHER:-mpirun} was not found; add its module to MODULES_LOAD, or set LAUNCHER"
    if [[ ${program##*/} == aprun ]]; then
        kind=aprun
    elif [[ $program == */pals/* ]]; then
        kind=pals
    elif [[ $("$program" --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
        kind=openmpi
    else
        kind=hydra
    fi
    launcher_command "$program" "$kind" "${ones[@]}"
    launch_per_node=("${command[@]}" "${launcher_args[@]}")
    launcher_command "$program" "$kind" "${host_ranks[@]}"
    launch=("${command[@]}" "${launcher_args[@]}")
}
