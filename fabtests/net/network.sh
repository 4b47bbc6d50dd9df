# shellcheck shell=bash disable=SC2034,SC2154
# Hosts as network namespaces. Host hN has 10.77.0.N and fd77::N on eth0, a veth whose other end is
# port pN of a bridge in the script's own namespace. A far host has a slow wire in place of the veth.

# isolate ARGUMENT...: starts the script anew in namespaces of its own. When it ends, however that
# comes about, the kernel takes its hosts and processes with it.
isolate() {
    [[ -z ${FABTESTS_ISOLATED:-} ]] || return 0
    local unshare=(unshare --net --mount --pid --kill-child --mount-proc) why
    command -v nft >/dev/null || die "nft is missing; install nftables"
    ((EUID == 0)) || unshare+=(--map-root-user)
    why=$("${unshare[@]}" sh -c 'ip link add br0 type bridge && nft add table bridge probe' 2>&1) ||
        die "cannot make a network to test on: $why. It takes root, or unprivileged user namespaces"
    FABTESTS_ISOLATED=1 exec "${unshare[@]}" "$0" "$@"
}

build_wire() {
    "${CC:-cc}" -std=c11 -O2 -Wall -Wextra -Werror -o "$scratch/wire" "$root/fabtests/net/wire.c"
}

make_bridge() {
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip link add br0 up type bridge
    ip address add 10.77.0.254/24 dev br0
    nft -f - <<<'table bridge net { chain faults { type filter hook forward priority 0; }; }'
}

# make_namespace NAME: it has only loopback.
make_namespace() {
    ip netns add "$1"
    ip -n "$1" link set lo up
}

# plug NAMESPACE DEVICE PORT ADDRESS...
plug() {
    local address
    ip link add name "$3" up master br0 type veth peer name "$2" netns "$1"
    for address in "${@:4}"; do
        # shellcheck disable=SC2046
        ip -n "$1" address add "$address" dev "$2" $([[ $address != *:* ]] || echo nodad)
    done
    # Each packet is to cross the bridge by itself, and be lost by itself.
    ip -n "$1" link set "$2" gso_max_segs 1 up
    until [[ $(ip -n "$1" link show "$2") == *'state UP'* && $(bridge link show dev "$3") == *forwarding* ]]; do
        sleep 0.02
    done
}

# make_host N: like many real ones, it has no default route, and a container bridge comes first.
make_host() {
    make_namespace "h$1"
    ip -n "h$1" link add docker0 up type bridge
    ip -n "h$1" link add name container up master docker0 type veth peer name inside
    ip -n "h$1" link set inside up
    ip -n "h$1" address add 172.17.0.1/16 dev docker0
    plug "h$1" eth0 "p$1" "10.77.0.$1/24" "fd77::$1/64"
}

# make_far_host N: a packet takes 1 ms to or from it.
make_far_host() {
    make_namespace "h$1"
    "$scratch/wire" 1000 "p$1" far
    ip link set far netns "h$1" name eth0
    ip -n "h$1" address add "10.77.0.$1/24" dev eth0
    ip -n "h$1" link set eth0 up
    ip link set "p$1" master br0 up
    until [[ $(bridge link show dev "p$1") == *forwarding* ]]; do sleep 0.02; done
}

# make_rail N M: joins two hosts by a link of their own, on which hN has 10.88.0.N.
make_rail() {
    local n
    ip -n "h$1" link add name rail type veth peer name rail netns "h$2"
    for n; do
        ip -n "h$n" address add "10.88.0.$n/24" dev rail
        ip -n "h$n" link set rail up
    done
    for n; do
        until [[ $(ip -n "h$n" link show rail) == *'state UP'* ]]; do sleep 0.02; done
    done
}

# shape N DEVICE [RATE]: limits what host N sends there, or lifts the limit.
shape() {
    if (($# == 3)); then
        tc -n "h$1" qdisc replace dev "$2" root tbf rate "$3" burst 128k latency 50ms
    else
        tc -n "h$1" qdisc delete dev "$2" root
    fi
}

# fault N MATCH: prints a command that drops the packets from and to host N which MATCH.
fault() {
    echo "nft 'add rule bridge net faults iifname p$1 ${2:-} drop; add rule bridge net faults oifname p$1 ${2:-} drop'"
}

mend='nft flush chain bridge net faults'
