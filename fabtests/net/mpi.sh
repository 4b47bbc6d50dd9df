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

eight_ranks_on_four_hosts() {
    local link
    prepare_mpi "$prefix" mpi-check
    keep_to_libfabric
    make_agent
    use_agent "$PWD/agent" "$h1:2,$h2:2,$h3:2,$h4:2"
    if [[ $mpi == MPICH* ]]; then launch+=(-localhost 10.77.0.254); else launch+=(--mca btl self); fi
    FI_PROVIDER=weft FI_WEFT_STATS=1 \
        bounded "${MPI_SECONDS:-180}" "${launch[@]}" -n 8 ./mpi-check 2>&1 | tr -d "\0" >mpi.log
    echo -n ": $(grep '^passed' mpi.log)"
    grep -q '^passed' mpi.log
    for link in shm tcp; do
        echo -n '; '
        FI_WEFT_LINKS=$link carrier 8 mpi.log
    done
    # A rank has one neighbour and may talk to itself. Any more, and shared memory has left its host.
    (($(grep -c '^weft shm peers=[0-2] ' mpi.log) == 8 && $(grep -c '^weft tcp peers=[0-6] ' mpi.log) == 8))
}
