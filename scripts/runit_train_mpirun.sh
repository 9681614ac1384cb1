#!/usr/bin/env bash
# usage: [RANKS=N] [HOSTFILE=FILE] scripts/runit_train_mpirun.sh [train flags]
#
# Trains the ml-images recipe on this machine, or on the hosts of a file. Site settings are in config.sh.
# Ctrl-C saves and stops, and the same command resumes. A second Ctrl-C quits at once.

root=$(dirname "$(realpath "$0")")/..
# shellcheck source=scripts/lib/job.sh
source "$root/scripts/lib/job.sh" && run_job local "$root" "$@"
