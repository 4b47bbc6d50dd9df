# shellcheck shell=bash
# What the scripts share.

set -euo pipefail

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")

export FI_PROVIDER_PATH=${FI_PROVIDER_PATH:-$target/release}
export FI_WEFT_IFACE=lo FI_TCP_IFACE=lo
provider=${FABTESTS_PROVIDER:-weft}

# die MESSAGE [LOG...]: shows the logs, and last the message.
die() {
    (($# < 2)) || tail -v -n 60 "${@:2}" >&2
    echo "$0: $1" >&2
    exit 1
}

# Makes $scratch, a directory that goes at exit, as do the script's background jobs.
make_scratch() {
    scratch=$(mktemp -d)
    trap 'end_jobs; rm -rf "$scratch"' EXIT
}

# A job that runs a function is a subshell, and the command is its child.
end_jobs() {
    local job
    for job in $(jobs -pr); do
        xargs -a "/proc/$job/task/$job/children" kill "$job" 2>/dev/null || true
    done
}

# bounded SECONDS COMMAND...: ends the command when its time is up, and says so.
bounded() {
    timeout --verbose --foreground --kill-after 5 "$@" </dev/null
}

# confine ARGUMENT...: starts the script anew in a network namespace that has only loopback, since
# launchers and fi_pingpong listen on every address. Where the system allows no such namespace,
# they still connect only to loopback.
confine() {
    [[ -z ${FABTESTS_CONFINED:-} ]] || return 0
    local unshare=(unshare --net)
    ((EUID == 0)) || unshare+=(--map-current-user --keep-caps)
    "${unshare[@]}" ip link set lo up 2>/dev/null || return 0

    # A user needs the capabilities only to bring loopback up; the tests must run without.
    FABTESTS_CONFINED=1 exec "${unshare[@]}" sh -c \
        'ip link set lo up && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"' sh "$0" "$@"
}

# carrier PROCESSES LOG...: sums the FI_WEFT_STATS lines of the first link that FI_WEFT_LINKS names,
# and fails unless that many processes both sent and received on it.
carrier() {
    [[ $provider == weft ]] || { echo "on $provider" && return; }
    local links=${FI_WEFT_LINKS:-shm}
    local link=${links%%,*}
    link=${link// /}
    awk -v link="${link,,}" -v processes="$1" '
        $1 == "weft" && $2 == link {
            split("", count)
            for (i = 3; i <= NF; i++) { split($i, pair, "="); count[pair[1]] = pair[2] + 0 }
            busy += (count["sent_bytes"] > 0 && count["received_bytes"] > 0)
            messages += count["sent"]
            bytes += count["sent_bytes"]
        }
        END {
            if (busy < processes) {
                printf "weft %s carried the traffic of %d of %d processes", link, busy, processes
                exit 1
            }
            printf "weft %s carried %d messages, %.0f MiB", link, messages, bytes / 2^20
        }' "${@:2}"
}

listens() {
    [[ -n $(ss -Hltn "sport = :$1") ]]
}

# pingpong_pair JOB COMMAND...: runs fi_pingpong's two sides, into $scratch/server and client.
pingpong_pair() {
    local job=$1 port=29592 server logs=("$scratch/server" "$scratch/client")
    local side=(bounded "${PINGPONG_SECONDS:-120}" "${@:2}")
    while listens $port; do ((port++)); done
    "${side[@]}" -B $port &>"${logs[0]}" &
    server=$!
    until listens $port; do
        kill -0 $server 2>/dev/null || die "$job: the server ended before it listened" "${logs[0]}"
        sleep 0.02
    done
    "${side[@]}" -P $port 127.0.0.1 &>"${logs[1]}" || die "$job: the client failed" "${logs[@]}"
    wait $server || die "$job: the server failed" "${logs[@]}"
}
