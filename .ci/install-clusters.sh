#!/usr/bin/env bash
# Install what tests/cluster needs, on Debian, as root. Starts no daemon; quick when all is there.
set -euo pipefail

tools=${RESNET_TEST_TOOLS:-/opt/resnet-test-tools} # tests/cluster/rig.py looks here too
debian_packages=(
    slurmctld slurmd slurm-client munge libpmix-dev iproute2
    gridengine-master gridengine-exec gridengine-client
    environment-modules podman runc openssh-server openssh-client
)

install_debian_packages() {
    local package missing=()
    for package in "${debian_packages[@]}"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if [[ ! -e /usr/sbin/policy-rc.d ]]; then # tells Debian's packages not to start their services
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get -o DPkg::Lock::Timeout=300 update -qq
    apt-get -o DPkg::Lock::Timeout=300 install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Debian 12 has no Apptainer and no S3 server, and its Lmod conflicts with Environment Modules. MPICH stays off the PATH.
install_conda_packages() {
    local packages=(apptainer rclone lmod mpich)
    [[ $(cat "$tools/.installed" 2>/dev/null) == "${packages[*]}" ]] && return
    if ! command -v micromamba >/dev/null; then
        echo "install-clusters: no micromamba, so the Apptainer, Lmod, MPICH and S3 tests will skip" >&2
        return
    fi
    micromamba create --quiet --yes --prefix "$tools" --override-channels -c conda-forge "${packages[@]}"
    echo "${packages[*]}" >"$tools/.installed"
}

((EUID == 0)) || { echo "install-clusters: run this as root" >&2; exit 2; }
install_debian_packages
install_conda_packages
