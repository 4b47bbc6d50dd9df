# shellcheck shell=bash disable=SC2034,SC2154
# MPI jobs as a user starts them: by the weft command, with no other setting. mpi/job/job.c explains
# the jobs.

job_cases=(
    graphs_and_nodes_are_right_behind_a_script
    a_rank_that_polls_its_own_window_serves_others
    the_summary_shows_what_weft_did_not_carry
    two_jobs_connect
    survivors_recover
    a_stranger_is_refused
    a_wrong_key_is_named
    a_killed_rank_is_named
    a_wrong_interface_is_named
    too_few_ports_are_named
    inspect_shows_the_tags_of_a_deadlock
    the_doctor_names_the_links
    the_doctor_shows_the_rails
    the_doctor_finds_a_bypass
    the_doctor_finds_what_is_wrong_with_each_host
)

weft=$target/release/weft

# The status of a case that does not apply to this MPI.
inapplicable=77

# on HOSTS: starts the launcher's command in $launch, and the same as a script in ./mpirun.
on() {
    launch=("${launcher[@]}")
    make_agent
    use_agent "$PWD/agent" "$1"
    [[ $mpi != MPICH* ]] || launch+=(-localhost 10.77.0.254)
    printf '#!/bin/bash\nexec %s "$@"\n' "${launch[*]@Q}" >mpirun
    chmod +x mpirun
    # There are more ranks than cores.
    export OMPI_MCA_mpi_yield_when_idle=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1
}

# run NAME ARGUMENT...: runs the weft command, into NAME.txt and NAME.log.
run() {
    bounded 60 "$weft" "${@:2}" >"$1.txt" 2>"$1.log"
}

# prints NAME LINE...: that job's program printed just these lines, in any order. Open MPI prints
# remarks of its own there as it recovers.
prints() {
    diff <(grep -aEo '(rank [0-9]+:|heard) .*' "$1.txt" | sort) <(printf '%s\n' "${@:2}" | sort) >&2 || die "$1 printed something else"
}

# has FILE PATTERN...
has() {
    local pattern
    for pattern in "${@:2}"; do
        grep -aEq -- "$pattern" "$1" || die "$1 has no line like '$pattern'" "$1"
    done
}

is_silent() {
    ! grep -a 'weft:' "$1.log" >&2 || die "weft spoke in an orderly job"
}

await() {
    timeout 30 sh -c "until [ -e $1 ]; do sleep 0.02; done" || die "$1 did not appear"
}

graphs_and_nodes_are_right_behind_a_script() {
    on "$h1:2"
    run graph run -- ./mpirun -n 2 "$job" graph
    prints graph "rank "{0,1}": 50 graphs of 50 are right"
    is_silent graph

    on "$h1:2,$h2:1"
    OMPI_MCA_pml_base_verbose=10 run node run --summary -- ./mpirun -n 3 "$job" node
    prints node "rank "{"0: 0","1: 1"}" of 2 on the node of rank 0" "rank 2: 0 of 1 on the node of rank 2"
    is_silent node
    has node.log '^ +tcp +2 +[23] '
    [[ $mpi == MPICH* ]] || has node.log 'selected cm'
}

a_rank_that_polls_its_own_window_serves_others() {
    [[ $mpi == 'Open MPI 5'* ]] || exit $inapplicable
    on "$h1,$h2"
    run flag run -- "${launch[@]}" -n 2 "$job" flag
    prints flag "rank "{0,1}": 7"
    is_silent flag
}

the_summary_shows_what_weft_did_not_carry() {
    [[ $mpi == MPICH* ]] || exit $inapplicable
    on "$h1:2"
    run own run --summary -- "${launch[@]}" -n 2 "$job" ring
    has own.log 'weft carried nothing.*--mpich-nolocal'
    run all run --summary --mpich-nolocal -- "${launch[@]}" -n 2 "$job" ring
    has all.log '^ +shm +1 +2 '
}

# Open MPI's jobs meet through a daemon. Version 5's starts their ranks too, in its own environment.
two_jobs_connect() {
    local daemon='' server
    launch=("${launcher[@]}")
    case $mpi in
    'Open MPI 4'*)
        "$prefix/bin/ompi-server" --no-daemonize --report-uri uri &>daemon.log &
        daemon=$!
        until [[ -s uri ]]; do sleep 0.02; done
        launch+=(--ompi-server file:uri)
        ;;
    Open*)
        "$weft" run --summary -- "$prefix/bin/prte" --allow-run-as-root --host localhost:2 \
            --report-pid pid &>daemon.log &
        daemon=$!
        timeout 30 sh -c 'until grep -q "DVM ready" daemon.log; do sleep 0.02; done'
        launch=("$prefix/bin/prun" --allow-run-as-root --pid file:pid)
        ;;
    esac
    run server run --summary -- "${launch[@]}" -n 1 "$job" accept port &
    server=$!
    await port
    run client run --summary -- "${launch[@]}" -n 1 "$job" connect port
    wait $server
    [[ -z $daemon ]] || { kill $daemon && wait $daemon; } || true
    prints server 'heard hello'
    prints client 'heard welcome'
    has client.log '^ +shm +1 +1 '
}

survivors_recover() {
    [[ $mpi == 'Open MPI 5'* ]] || exit $inapplicable
    on "$h1:3"
    run short run --summary -- "${launch[@]}" --with-ft ulfm -n 3 "$job" survive 1 || true
    prints short "rank "{0,1}": 2 are left"
    has short.log '^ +shm +1 +2 '

    on "$h1:1,$h2:2"
    sed -i 's/"\$@"/--with-ft ulfm &/' mpirun
    run long run --summary -- ./mpirun -n 3 "$job" survive 100000 || true
    prints long "rank "{0,1}": 2 are left"
    has long.log '^ +tcp +2 +2 '
}

# A write under a wrong region key fails with the same code, so the log must give the cause.
a_stranger_is_refused() {
    local running port
    on "$h1,$h2"
    FI_WEFT_PORTS=7000-7003 run job run -- "${launch[@]}" -n 2 "$job" ring go &
    running=$!
    await waiting
    ! grep -asFf "$XDG_CONFIG_HOME/weft/key" /proc/[0-9]*/cmdline >&2 || die "the key is on a command line"
    for port in $(ip netns exec h1 ss -Hltn 'sport >= 7000 and sport <= 7003' | grep -o ':700.'); do
        NODE_PORT=${port#:} node 3 deliver "$h1" 1 8 expect "$h1" EACCES write "$h1" 1 8 expect "$h1" EACCES
        join
    done
    touch go
    wait $running
    prints job "rank "{0,1}": passed"
    has h3.log 'another job key'
    has job.log "^weft: rank 0 on h1 .*refus.*$h3.*another job key"
    ! grep -a 'denied' h3.log >&2 || die "a write got past the job key"
}

# fails_with PATTERN JOB SETUP: each rank runs the setup, then the job, which must end in failure. A
# rank that fails waits for the line, or the launcher could kill the rank that is to write it.
fails_with() {
    local status=0
    printf '%s\n' "$1" >expected
    local linger="timeout 20 sh -c 'until grep -aEqf $PWD/expected $PWD/job.log; do sleep 0.05; done'"
    run job run -- "${launch[@]}" -n 2 sh -c "$3; $job $2 || { $linger; exit 1; }" || status=$?
    ((status != 0 && status != 124)) || die "the job ended with status $status"
    has job.log "$1"
}

a_wrong_key_is_named() {
    on "$h1,$h2"
    # shellcheck disable=SC2016
    fails_with '^weft: rank . on h. .*10\.77\.0\..:.*another job key.*FI_WEFT_UUID' ring \
        'export FI_WEFT_UUID=$(uname -n)'
}

a_killed_rank_is_named() {
    on "$h1,$h2"
    fails_with "^weft: rank 0 on h1 .*$h2:.* died" die true
}

a_wrong_interface_is_named() {
    on "$h1,$h2"
    FI_WEFT_IFACE=docker0 fails_with '^weft: rank . on h. .*172\.17\.0\.1:.*FI_WEFT_IFACE' ring true
}

too_few_ports_are_named() {
    on "$h1:2"
    FI_WEFT_PORTS=7000 fails_with '^weft: rank . on h1 .*no port is free.*FI_WEFT_PORTS' ring true
}

inspect_shows_the_tags_of_a_deadlock() {
    local running
    on "$h1,$h2"
    "$weft" run -- "${launch[@]}" -n 2 "$job" deadlock </dev/null &>job.log &
    running=$!
    await pid0
    await pid1
    # Rank 1's message may still be on its way.
    for _ in {1..100}; do
        ip netns exec h1 "$weft" inspect "$(<pid0)" >inspect.log 2>&1 || true
        ! grep -qw 777 inspect.log || break
        sleep 0.05
    done
    kill $running
    wait $running || true
    has inspect.log "^ +posted .*\b4242\b" "^ +unexpected +$h2:.*\b777\b" "^ +$h2:[0-9]+ +tcp"
}

the_doctor_names_the_links() {
    on "$h1:2,$h2:1"
    run doctor doctor -- "${launch[@]}" -n 3
    has doctor.txt '^ok +launcher +started 3 ranks on h1, h2$' '^ok +mpi +weft carries.* tcp' \
        "^ok +links +h1 \($h1\) reaches itself over shm; h2 over tcp$" \
        "^ok +links +h2 \($h2\) reaches itself over shm; h1 over tcp$"
}

the_doctor_shows_the_rails() {
    [[ $mpi == MPICH* ]] || exit $inapplicable
    on "$h1,$h2"
    railed
    run doctor doctor -- "${launch[@]}" -n 2
    has doctor.txt '^ok +rails +eth0, rail each carry a share to h1$' '^ok +rails .* to h2$'
    ip -n h2 route add unreachable 10.88.0.1
    run cut doctor -- "${launch[@]}" -n 2
    has cut.txt '^warning +rails +only 1 of eth0, rail carry a share to h2$' 'leaving out rail 1'
}

the_doctor_finds_a_bypass() {
    [[ $mpi == Open* ]] || exit $inapplicable
    on "$h1,$h2"
    sed -i 's/"\$@"/--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include eth0 &/' mpirun
    ! run doctor doctor -- ./mpirun -n 2 || die "the doctor passed" doctor.txt
    has doctor.txt '^FAILED +mpi +the MPI bypasses weft'
}

# h1 has a short listen queue, h2 a firewall, h3 no library, and h4 and h5 a container's address.
the_doctor_finds_what_is_wrong_with_each_host() {
    [[ $mpi == MPICH* ]] || exit $inapplicable
    on "$h1,$h2,$h3,$h4,$h5"
    # shellcheck disable=SC2016
    local setup='case $(uname -n) in h3) FI_PROVIDER_PATH=/none ;; h[45]) export FI_WEFT_IFACE=docker0 ;; esac; exec "$@"'
    ip netns exec h1 sysctl -qw net.core.somaxconn=16
    nft add rule bridge net faults oifname p2 tcp dport 7000-7099 drop
    ! FI_WEFT_PORTS=7000-7099 run doctor doctor -- "${launch[@]}" -n 5 sh -c "$setup" sh ||
        die "the doctor passed" doctor.txt
    ip netns exec h1 sysctl -qw net.core.somaxconn=4096
    has doctor.txt '^warning +listen queue +is short: 16 on h1' "^FAILED +links +h1 cannot reach h2 at $h2:70" \
        '^FAILED +provider +libfabric on h3 does not find' '^FAILED +address +h4, h5 share the address 172.17.0.1' \
        '^ok +links +h2 .* h1 over tcp'
}
