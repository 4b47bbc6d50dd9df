# shellcheck shell=bash disable=SC2034,SC2154
# Two hosts that are joined by a second link.

rail_cases=(
    two_rails_share_a_long_message
    a_message_outlives_the_cut_of_the_second_rail
    a_rail_that_is_down_or_unreachable_is_left_out
)

# railed: gives h1 and h2 their second link, until the case ends.
railed() {
    trap unrail EXIT
    make_rail 1 2
    shape 1 eth0 400mbit
    shape 1 rail 400mbit
    export FI_WEFT_RAILS=eth0,rail FI_WEFT_STATS=1
}

# A filter would come back with the next device of that name.
unrail() {
    ip netns exec h1 nft flush ruleset netdev
    ip netns exec h2 nft flush ruleset netdev
    ip -n h1 link delete rail
    ip -n h2 route flush type unreachable
    shape 1 eth0
}

# carried RAIL: the bytes that it brought h2.
carried() {
    grep -oP "rail$1_bytes=\K\d+" h2.log || echo 0
}

two_rails_share_a_long_message() {
    railed
    node 2 recv "$h1" 1 16000000 recv "$h1" 3 8 expect "$h1" ok
    node 1 send "$h2" 1 16000000 send "$h2" 3 8 expect "$h2" ok
    join
    (($(carried 0) + $(carried 1) == 16000000 && $(carried 0) > 4000000 && $(carried 1) > 4000000))
    ! grep ':weft:' h1.log h2.log >&2 || die "weft spoke in an orderly job"
}

# The cut comes once the rail has carried some pieces. It is silent both ways, or the sender's
# retransmissions and its hang-up would still reach the receiver.
a_message_outlives_the_cut_of_the_second_rail() {
    railed
    export FI_WEFT_PEER_TIMEOUT=3s
    # Until the cut the links are slow, so that it may come seconds late.
    shape 1 eth0 24mbit
    shape 1 rail 24mbit
    node 2 recv "$h1" 1 40000000 expect "$h1" ok say whole hear over
    node 1 send "$h2" 1 40000000 expect "$h2" ok hear over
    timeout 30 ip netns exec h1 sh -c \
        "until [ \$(cat /sys/class/net/rail/statistics/tx_bytes) -gt 2000000 ]; do sleep 0.01; done" ||
        die "the second rail carries nothing"
    for host in h2 h1; do
        ip netns exec $host nft 'add table netdev cut; add chain netdev cut in { type filter hook ingress device rail priority 0; policy drop; }'
    done
    [[ ! -e whole ]] || die "the cut came too late"
    shape 1 eth0 400mbit
    timeout 30 sh -c 'until [ -e whole ] && grep -q "leaving out rail 1 (10.88.0.2) to 10.77.0.1" h2.log; do sleep 0.05; done' ||
        die "the message is not whole, or the cut is not reported: $(ls)"
    touch over
    join
    (($(carried 0) + $(carried 1) == 40000000 && $(carried 1) > 1000000 && $(carried 1) < 15000000))
}

a_rail_that_is_down_or_unreachable_is_left_out() {
    railed
    export FI_WEFT_RAILS=eth0,nonesuch0,rail
    ip -n h2 route add unreachable 10.88.0.1
    node 2 recv "$h1" 2 1000000 expect "$h1" ok
    node 1 send "$h2" 2 1000000 expect "$h2" ok
    join
    (($(carried 0) == 2000000))
    (($(grep -c 'leaving out the rail nonesuch0' h2.log) == 1))
    (($(grep -c 'leaving out rail 2 (10.88.0.2) to 10.77.0.1' h2.log) == 1))
}
