#!/usr/bin/env bash
# supervise.sh PARENT LOG COPY COMMAND...: run COMMAND with its output in both files; end it on ALRM or with PARENT.
#
# The job script starts this in a session of its own. Ctrl-C and Grid Engine signal a whole process group,
# and mpirun answers by killing its ranks too fast for them to save.

parent=$1 log=$2 copy=$3 quit=''
shift 3
trap : TERM USR1 USR2
trap 'quit=1' ALRM HUP # under nohup, HUP cannot be trapped

exec 3> >(trap '' TERM USR1 USR2 ALRM HUP PIPE && exec tee -a "$log" "$copy")
logger=$!
"$@" </dev/null >&3 2>&3 3>&- &
child=$!
exec 3>&-

patience=50
while kill -0 "$child" 2>/dev/null; do
    if [[ $quit ]] || ! kill -0 "$parent" 2>/dev/null; then
        ((patience == 50)) && kill "$child"
        ((patience-- == 0)) && kill -KILL "$child"
    fi
    sleep 0.2
done
wait "$child"
status=$?

# The job script reads the output next. A stray process may hold the pipe open, so do not wait for ever.
for _ in {1..100}; do
    kill -0 "$logger" 2>/dev/null || break
    sleep 0.1
done
exit "$status"
