# shellcheck shell=bash disable=SC2034,SC2154
# The cases. node.c explains the steps.

cases=(
    the_best_interface_comes_first
    an_address_that_cannot_serve_is_not_offered
    connections_leave_by_the_endpoints_interface
    both_families_connect_from_both_sides
    a_connect_fails_by_refusal_or_in_time
    a_full_listen_queue_is_not_a_dead_host
    a_first_inject_needs_no_further_call
    a_caller_that_seldom_polls_gets_through
    a_caller_that_was_too_busy_to_greet_calls_again
    a_cut_ends_every_operation_and_spares_other_peers
    a_stopped_peer_with_full_buffers_loses_nothing
    completed_sends_outlive_their_sender_despite_loss
    close_does_not_wait_for_a_peer_that_computes
    close_waits_until_what_was_lost_is_resent
    close_gives_up_on_cut_peers_at_one_deadline
    a_rebooted_host_is_reached_again
)

h1=10.77.0.1 h2=10.77.0.2 h3=10.77.0.3 h4=10.77.0.4 h5=10.77.0.5 h6=10.77.0.6
nodes=()
hub='nsenter --net=/proc/1/ns/net'

# node N STEP...: starts a node on host N, and waits until it listens.
node() {
    rm -f "up$1"
    FI_WEFT_PORTS=7000 FI_LOG_LEVEL=warn FI_LOG_PROV=weft \
        ip netns exec "h$1" "$scratch/node" say "up$1" "${@:2}" >>"h$1.out" 2>>"h$1.log" &
    nodes+=($!)
    until [[ -e up$1 ]]; do
        [[ -e /proc/$! || -e up$1 ]] || die "the node on h$1 did not start"
        sleep 0.01
    done
}

# Waits for all nodes to succeed.
join() {
    local node
    for node in "${nodes[@]}"; do
        wait "$node"
    done
    nodes=()
}

# domains NAMESPACE EXPECTED
domains() {
    local found
    found=$(ip netns exec "$1" fi_info -p weft | awk '$1 == "domain:" && !seen[$2]++ { print $2 }' | xargs)
    [[ $found == "$2" ]] || die "$1 has the domains '$found', not '$2'"
}

the_best_interface_comes_first() {
    make_namespace laptop
    domains laptop lo
    domains h1 'eth0 lo docker0'
    plug laptop first q1 10.78.0.1/24
    plug laptop second q2 10.79.0.1/24
    domains laptop 'first second lo'
    ip -n laptop route add default via 10.79.0.254
    domains laptop 'second first lo'
    FI_WEFT_IFACE=10.78.0.0/16 domains laptop first
    ip -n laptop link set first down
    domains laptop 'second lo'
}

an_address_that_cannot_serve_is_not_offered() {
    make_namespace lonely
    plug lonely eth0 q3 fe80::1/64
    # With this many probes for a duplicate, the address stays tentative.
    ip netns exec lonely sysctl -qw net.ipv6.conf.eth0.dad_transmits=100
    ip -n lonely address add fd78::1/64 dev eth0
    FI_LOG_LEVEL=warn domains lonely lo 2>default.log
    grep -q 'eth0 has only a link-local address' default.log
    ! FI_WEFT_IFACE=eth0 ip netns exec lonely fi_info -p weft 2>named.log || die "eth0 is offered"
    grep -q 'FI_WEFT_IFACE=eth0.*link-local' named.log
}

# h7 has two interfaces in one subnet, and routes by source, as hosts in a cloud do.
connections_leave_by_the_endpoints_interface() {
    make_namespace h7
    plug h7 eth0 p7 10.77.0.7/24
    plug h7 eth1 p8 10.77.0.8/24
    ip -n h7 route add 10.77.0.0/24 dev eth1 table 8
    ip -n h7 rule add from 10.77.0.8 table 8
    ip netns exec h7 sysctl -qw net.ipv4.conf.all.arp_{ignore=1,announce=2}
    eval "$(fault 7)"
    node 2 recv 10.77.0.8 1 100000 expect 10.77.0.8 ok
    FI_WEFT_IFACE=eth1 node 7 deliver $h2 1 100000 expect $h2 ok
}

both_families_connect_from_both_sides() {
    local net one two
    for net in 10.77.0. fd77::; do
        one=${net}1 two=${net}2
        export FI_WEFT_IFACE=$one/24
        node 1 doze up2 send "$two" 50 100000 recv "$two" 50 100000 expect "$two" ok
        node 2 send "$one" 50 100000 recv "$one" 50 100000 expect "$one" ok
        join
        rm up2
    done
}

a_connect_fails_by_refusal_or_in_time() {
    FI_WEFT_CONN_TIMEOUT=500ms node 1 send $h2 2 8 expect $h2 ECONNREFUSED \
        run "$hub $(fault 2)" send $h2 2 8 expect $h2 ETIMEDOUT within 5000 \
        send 10.99.0.1 1 8 expect 10.99.0.1 ENETUNREACH
}

# The queue holds one connection, and h2 computes until the other callers' timeout has passed.
a_full_listen_queue_is_not_a_dead_host() {
    local n
    ip netns exec h2 sysctl -qw net.core.somaxconn=0
    node 2 run 'timeout 30 sh -c "until grep -qs \"still trying\" h[136].log; do sleep 0.05; done"' \
        recv $h1 1 8 recv $h3 1 8 recv $h6 1 8 expect $h1 ok expect $h3 ok expect $h6 ok
    ip netns exec h2 sysctl -qw net.core.somaxconn=4096
    for n in 1 3 6; do
        FI_WEFT_CONN_TIMEOUT=500ms node $n deliver $h2 1 8 expect $h2 ok
    done
}

a_first_inject_needs_no_further_call() {
    node 6 doze sent recv $h1 10 4096 expect $h1 ok say heard
    node 1 inject $h6 10 4096 say sent doze heard
}

# Its calls are further apart than the listener waits for a handshake.
a_caller_that_seldom_polls_gets_through() {
    export FI_WEFT_CONN_TIMEOUT=100ms
    node 6 recv $h1 1 8 expect $h1 ok
    node 1 pace 300 inject $h6 1 8
}

a_caller_that_was_too_busy_to_greet_calls_again() {
    FI_WEFT_CONN_TIMEOUT=100ms node 2 recv $h1 1 8 expect $h1 ok
    node 1 run "$hub $(fault 2 'ip protocol tcp')" deliver $h2 1 8 run "$hub $mend" \
        run 'timeout 30 sh -c "until grep -q greet h2.log; do sleep 0.05; done"' expect $h2 ok
}

# At the cut, h2 is idle, h3 has stopped reading, and h4 is sent more.
a_cut_ends_every_operation_and_spares_other_peers() {
    export FI_WEFT_PEER_TIMEOUT=3s
    local n
    for n in 2 3 4; do
        node $n recv $h1 1 8 expect $h1 ok doze over
    done
    node 5 recv $h1 2 8 expect $h1 ok
    node 1 deliver $h2 1 8 deliver $h3 1 8 deliver $h4 1 8 expect $h2 ok expect $h3 ok expect $h4 ok \
        deliver $h5 1 8 expect $h5 ok recv $h2 1 8 send $h2 1 1000000 deliver $h3 100 16000 poll 500 \
        run "$hub $(fault 2); $hub $(fault 3); $hub $(fault 4)" deliver $h4 10 16000 \
        expect $h2 ETIMEDOUT expect $h3 ETIMEDOUT expect $h4 ETIMEDOUT within 15000 \
        deliver $h5 1 8 expect $h5 ok say over
}

a_stopped_peer_with_full_buffers_loses_nothing() {
    export FI_WEFT_PEER_TIMEOUT=3s
    node 2 recv $h1 1 8 expect $h1 ok stop recv $h1 500 16000 recv $h1 2 9000000 expect $h1 ok
    node 1 deliver $h2 1 8 expect $h2 ok send $h2 500 16000 send $h2 2 9000000 poll 7000 \
        run "ss -Hti dst $h2 | grep -q notsent && kill -CONT $!" expect $h2 ok
}

# A tenth of the packets is lost, and the sender closes with input unread.
completed_sends_outlive_their_sender_despite_loss() {
    local round
    export FI_WEFT_TIMEOUT=60s
    for round in 1 2 3 4 5; do
        $mend
        node 2 recv $h1 1 8 expect $h1 ok inject $h1 10 4096 say unread$round \
            doze closing$round run 'sleep 0.1' inject $h1 1 8 recv $h1 7 4096 expect $h1 ok
        node 1 send $h2 1 8 expect $h2 ok doze unread$round \
            run "$hub $(fault 2 'numgen random mod 100 < 10')" \
            send $h2 7 4096 expect $h2 ok say closing$round
        join
    done
}

# h6 comes back only after the close, and its first act is to write to the closed socket.
close_does_not_wait_for_a_peer_that_computes() {
    local steps size
    export FI_WEFT_TIMEOUT=120s
    for size in 8 4096; do
        for steps in "send $h6 5000 $size poll 100" "flood $h6 $size"; do
            node 6 recv $h1 1 8 expect $h1 ok inject $h1 1 8 say away doze gone inject $h1 1 8 \
                run 'sleep 0.05' recv $h1 count $size expect $h1 ok
            # shellcheck disable=SC2086
            node 1 deliver $h6 1 8 expect $h6 ok doze away $steps tally $h6 count \
                run true close within 30000 say gone
            join
            rm away gone
        done
    done
}

# All is transmitted, but lost. Were the socket closed, the receiver's inject would reset it.
close_waits_until_what_was_lost_is_resent() {
    node 2 recv $h1 1 8 expect $h1 ok doze closing run 'sleep 0.3' inject $h1 1 8 \
        run "sleep 0.1; $hub $mend" recv $h1 1 1000 expect $h1 ok
    FI_WEFT_TIMEOUT=60s node 1 deliver $h2 1 8 expect $h2 ok run "$hub $(fault 2 'ip length > 1000')" \
        send $h2 1 1000 expect $h2 ok say closing
}

close_gives_up_on_cut_peers_at_one_deadline() {
    local n meet=() lose=()
    for n in 2 3 4 5 6; do
        node $n hear gone
        meet+=(deliver "10.77.0.$n" 1 8 expect "10.77.0.$n" ok) lose+=(inject "10.77.0.$n" 1 1000)
    done
    FI_WEFT_TIMEOUT=1s node 1 "${meet[@]}" run "$hub $(fault 1)" "${lose[@]}" close within 4500
    wait $!
    (($(grep -c "giving up on 1024 unsent bytes for 10.77.0.[2-6]:7000" h1.log) == 5))
    touch gone
}

# The old connection ends with no packet, so h1 still has it when h2 calls again.
a_rebooted_host_is_reached_again() {
    node 2 recv $h1 1 8 expect $h1 ok hear down
    local old=$!
    node 1 deliver $h2 1 8 expect $h2 ok run "$hub $(fault 2)" say down \
        recv $h2 1 8 expect $h2 ok deliver $h2 1 8 expect $h2 ok say over
    wait $old
    ip link del p2
    ip netns del h2
    make_host 2
    $mend
    ip -n h1 neighbour flush all
    node 2 send $h1 1 8 expect $h1 ok hear over
}
