# shellcheck shell=bash disable=SC2034,SC2154
# What the scripts that run MPI jobs share. It follows common.sh.

# mpi_tool PREFIX NAME: Debian installs each MPI's commands under a suffix, and lets either own the
# plain names.
mpi_tool() {
    local path
    for path in "$1/bin/$2"{.openmpi,}; do
        [[ -x $path ]] && echo "$path" && return
    done
    die "$1/bin has no $2"
}

# prepare_mpi PREFIX PROGRAM [FOLDER]: builds that folder, or fabtests/mpi, as PROGRAM. Sets $mpi to a
# name such as "MPICH 5.0.1" or "Open MPI 4.1.4", and starts the launcher's command in $launch.
prepare_mpi() {
    local prefix mpicc version
    prefix=$(realpath "$1")
    mpicc=$(mpi_tool "$prefix" mpicc)
    OMPI_CC=${CC:-cc} MPICH_CC=${CC:-cc} "$mpicc" -std=c11 -O2 -g -Wall -Wextra -Werror \
        -Wl,-rpath,"$prefix/lib" -o "$2" "${3:-$root/fabtests/mpi}"/*.c

    launch=("$(mpi_tool "$prefix" mpiexec)")
    version=$("${launch[0]}" --version)
    if [[ $version =~ HYDRA.*Version:\ +([0-9.]+) ]]; then
        mpi="MPICH ${BASH_REMATCH[1]}"
    elif [[ $version =~ Open.*\)\ ([0-9.]+) ]]; then
        mpi="Open MPI ${BASH_REMATCH[1]}"
        launch+=(--allow-run-as-root --bind-to none)
    else
        die "neither Open MPI nor MPICH: $version"
    fi
}

# Leaves the job's messages no way but libfabric, and has ranks that wait give up their cores.
keep_to_libfabric() {
    if [[ $mpi == MPICH* ]]; then
        export MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1
    else
        launch+=(--mca pml cm --mca mtl ofi --mca coll '^ucc,han' --mca mpi_yield_when_idle 1)
    fi
}

# use_agent FILE HOSTS: has the launcher reach those hosts by FILE, in place of ssh.
use_agent() {
    if [[ $mpi == MPICH* ]]; then
        launch+=(-launcher rsh -launcher-exec "$1" -hosts "$2")
    else
        # Version 4 reads the first names, and version 5 the second.
        export {OMPI_MCA_plm_rsh,PRTE_MCA_plm_ssh}_{agent="$1",no_tree_spawn=1}
        launch+=(--host "$2")
    fi
}
