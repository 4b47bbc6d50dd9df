# shellcheck shell=bash
# What is installed, and where.
#
#   PREFIX       where the command, the manual page, the header and the stand-in for tcp go
#                (default: /usr/local)
#   PROVIDERDIR  where the library goes (default: for /usr and /usr/local, the folder in which the
#                system's libfabric looks; otherwise PREFIX/lib/libfabric)
#   DESTDIR      is put before every path, for staging

# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/common.sh"

prefix=$(realpath -ms "${PREFIX:-/usr/local}")
destdir=${DESTDIR:+$(realpath -ms "$DESTDIR")}
built=$target/release

is_system() {
    [[ $prefix == /usr || $prefix == /usr/local ]]
}

provider_folder() {
    is_system || { echo "$prefix/lib/libfabric" && return; }
    # libfabric looks beside itself.
    local libfabric
    libfabric=$(PATH=$PATH:/usr/sbin:/sbin ldconfig -p |
        awk '$1 == "libfabric.so.1" && !found++ { print $NF }')
    [[ $libfabric ]] || die "the system has no libfabric; install it, or set PROVIDERDIR"
    echo "$(realpath "$(dirname "$libfabric")")/libfabric"
}

providers=${PROVIDERDIR:-$(provider_folder)}

# each_file COMMAND: calls it with the mode, the source and the destination of every file.
each_file() {
    "$1" 644 "$built/libweft_fi.so" "$destdir$providers/libweft-fi.so"
    "$1" 644 "$built/libweft_as_tcp.so" "$destdir$prefix/lib/weft/as-tcp/libweft-as-tcp-fi.so"
    "$1" 755 "$built/weft" "$destdir$prefix/bin/weft"
    "$1" 644 "$root/docs/fi_weft.7" "$destdir$prefix/share/man/man7/fi_weft.7"
    "$1" 644 "$root/packaging/fi_ext_weft.h" "$destdir$prefix/include/rdma/fi_ext_weft.h"
}

# may_change MODE SOURCE DESTINATION
may_change() {
    local folder=${3%/*}
    until [[ -e $folder/ ]]; do folder=${folder%/*}; done
    [[ -w $folder/ ]] || die "cannot write to $folder/; use sudo, or another PREFIX, such as \$HOME/.local"
}
