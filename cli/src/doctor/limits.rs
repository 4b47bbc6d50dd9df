//! The system's limits that would hurt a job.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit};

use super::finding::Finding;

/// A network peer takes a descriptor, or two if both sides connect at once. This serves 2,000 of them.
const DESCRIPTORS: u64 = 4096;

pub(super) fn check() -> [Finding; 3] {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let consents = crate::settings::is_on("FI_WEFT_PTRACER");
    [
        descriptors(getrlimit(Resource::Nofile)),
        locked_memory(getrlimit(Resource::Memlock).current, has_rdma_device()),
        ptrace(scope.trim().parse().unwrap_or(0), consents),
    ]
}

pub(super) fn has_rdma_device() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

fn descriptors(limit: Rlimit) -> Finding {
    const CHECK: &str = "descriptors";
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    let detail = format!("{soft}, enough for about {} network peers a process", soft / 2);
    if soft >= DESCRIPTORS {
        Finding::ok(CHECK, detail)
    } else if hard >= DESCRIPTORS {
        Finding::warning(
            CHECK,
            detail,
            format!("for larger jobs, use `weft run`, or `ulimit -n {hard}`"),
        )
    } else {
        Finding::warning(
            CHECK,
            detail,
            "for larger jobs, raise nofile in /etc/security/limits.conf",
        )
    }
}

fn locked_memory(limit: Option<u64>, rdma: bool) -> Finding {
    const CHECK: &str = "locked memory";
    match limit.map(|bytes| bytes >> 10) {
        None => Finding::ok(CHECK, "unlimited"),
        Some(kib) if !rdma => Finding::ok(CHECK, format!("{kib} KiB; only verbs would need any")),
        Some(kib) => Finding::warning(
            CHECK,
            format!("{kib} KiB, which bounds the peers that verbs can serve"),
            "set memlock to unlimited in /etc/security/limits.conf",
        ),
    }
}

/// `consents` is `FI_WEFT_PTRACER`.
fn ptrace(scope: u32, consents: bool) -> Finding {
    const CHECK: &str = "ptrace";
    if scope == 0 || scope == 1 && consents {
        return Finding::ok(CHECK, "Yama does not keep ranks from reading each other's memory");
    }
    let detail = format!(
        "ptrace_scope is {scope}: long transfers are copied twice, and only while both sides poll"
    );
    // Above 1, a process's own consent is not enough.
    let remedy = match scope {
        1 => "set FI_WEFT_PTRACER=yes, which lets your other processes reach a rank's memory",
        _ => "as root, set kernel.yama.ptrace_scope to 0, or to 1 and use FI_WEFT_PTRACER=yes",
    };
    Finding::warning(CHECK, detail, remedy)
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status;
    use super::*;

    #[test]
    fn locked_memory_matters_only_with_a_device() {
        assert_eq!(locked_memory(Some(64 << 10), false).status, Status::Ok);
        assert_eq!(locked_memory(None, true).status, Status::Ok);
        assert_eq!(locked_memory(Some(64 << 10), true).status, Status::Warning);
    }

    #[test]
    fn consent_lifts_only_the_first_ptrace_scope() {
        let fine = |consents| [0, 1, 2].map(|scope| ptrace(scope, consents).status == Status::Ok);
        assert_eq!([fine(false), fine(true)], [[true, false, false], [true, true, false]]);
    }
}
