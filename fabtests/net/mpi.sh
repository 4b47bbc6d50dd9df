# shellcheck shell=bash disable=SC2154
# An MPI job across the hosts, with no setting of weft's but the one that shows its counters.

# Stands in for ssh.
make_agent() {
    cat >agent <<'END'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "h${host##*.}" unshare --uts sh -c "hostname h${host##*.}; $*"
END
    chmod +x agent
}

# eight_ranks_on_four_hosts PREFIX
eight_ranks_on_four_hosts() {
    local bin=$1/bin suffix='' hosts=$h1:2,$h2:2,$h3:2,$h4:2 launch link
    [[ ! -x $bin/mpiexec.openmpi ]] || suffix=.openmpi
    OMPI_CC=${CC:-cc} MPICH_CC=${CC:-cc} "$bin/mpicc$suffix" -O2 -Wl,-rpath,"$1/lib" -o mpi-check \
        "$root"/fabtests/mpi/*.c
    make_agent

    launch=("$bin/mpiexec$suffix")
    if [[ -x $bin/mpiexec.hydra && -z $suffix ]]; then
        export MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1
        launch+=(-launcher rsh -launcher-exec "$PWD/agent" -localhost 10.77.0.254 -hosts "$hosts")
    else
        # Version 4 reads the first names, and version 5 the second.
        export {OMPI_MCA_plm_rsh,PRTE_MCA_plm_ssh}_{agent="$PWD/agent",no_tree_spawn=1}
        launch+=(--allow-run-as-root --bind-to none -H "$hosts" --mca mpi_yield_when_idle 1)
        launch+=(--mca pml cm --mca mtl ofi --mca btl self --mca coll '^ucc,han')
    fi
    FI_PROVIDER=weft FI_WEFT_STATS=1 TMPDIR=$PWD \
        bounded "${MPI_SECONDS:-180}" "${launch[@]}" -n 8 ./mpi-check 2>&1 | tr -d "\0" >mpi.log
    echo -n " under $1: $(grep '^passed' mpi.log)"
    grep -q '^passed' mpi.log
    for link in shm tcp; do
        echo -n '; '
        FI_WEFT_LINKS=$link carrier 8 mpi.log
    done
    # A rank has one neighbour and may talk to itself. Any more, and shared memory has left its host.
    (($(grep -c '^weft shm peers=[0-2] ' mpi.log) == 8 && $(grep -c '^weft tcp peers=[0-6] ' mpi.log) == 8))
}
