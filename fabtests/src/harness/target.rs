//! The provider under test, and the environment in which it runs.

use std::env;
use std::path::Path;
use std::sync::OnceLock;

use rustix::process::geteuid;
use weft_client::Info;
use weft_client::sys::*;

use super::case::Need;
use super::{Child, gpu, sandbox};

const LIBRARY: &str = "libweft_fi.so";

/// The capabilities that a node has, unless a case says otherwise.
const CAPS: [u64; 5] = [FI_MSG, FI_TAGGED, FI_DIRECTED_RECV, FI_SOURCE, FI_MULTI_RECV];

/// The capabilities that some cases add.
const EXTRAS: [u64; 4] = [FI_RMA, FI_ATOMIC, FI_RMA_EVENT, FI_NAMED_RX_CTX];

static TARGET: OnceLock<Target> = OnceLock::new();

pub(crate) fn target() -> &'static Target {
    TARGET.get().expect("the runner has found the provider")
}

pub(crate) struct Target {
    pub(crate) provider: String,
    /// Those of [`CAPS`] that it has.
    pub(crate) caps: u64,
    /// Those of [`EXTRAS`] that it has.
    extras: u64,
    /// The link by which weft reaches a process on this host.
    pub(crate) link: String,
    /// The kinds of memory that buffers take turns in, or none if there is no GPU.
    pub(super) memory: Vec<Option<gpu::Allocator>>,
    mounts: bool,
}

impl Target {
    /// Prepares the environment, and asks the provider what it can do.
    pub(super) fn find() -> Result<&'static Self, String> {
        let provider = env::var("FABTESTS_PROVIDER").unwrap_or_else(|_| "weft".into());
        let links = env::var("FI_WEFT_LINKS").unwrap_or_else(|_| "shm".into());
        let link = links.split(',').next().unwrap_or_default().trim().to_lowercase();
        let memory = gpu::kinds();
        if !memory.is_empty() {
            default_variable("FI_WEFT_HMEM", "yes");
        }
        let mut target = Self { provider, caps: 0, extras: 0, link, memory, mounts: false };
        prepare_environment(&target.provider);

        if target.is_weft() {
            find_library()?;
        }
        target.caps = ask(|| target.probe(0, &CAPS));
        if target.caps == 0 {
            return Err(format!(
                "libfabric has no provider `{}` with FI_EP_RDM; FI_LOG_LEVEL=info tells why",
                target.provider
            ));
        }
        if target.is_weft() {
            // A capability that weft loses must fail its cases, and not drop them.
            (target.caps, target.extras) = (CAPS.iter().sum(), EXTRAS.iter().sum());
        } else {
            target.extras = ask(|| target.probe(target.caps, &EXTRAS));
        }
        target.mounts = ask(|| sandbox::private_mounts().is_ok().into()) != 0;
        if target.mounts && !target.is_weft() {
            // Stock providers leave files there when a case kills them.
            sandbox::cover("/dev/shm", "size=75%");
        }
        default_variable("FI_LOG_LEVEL", "warn");
        Ok(TARGET.get_or_init(|| target))
    }

    pub(crate) fn is_weft(&self) -> bool {
        self.provider == "weft"
    }

    /// Hints for a reliable, unconnected endpoint of this provider.
    pub(crate) fn hints(&self, caps: u64) -> Info {
        let mut hints = Info::hints(&self.provider);
        hints.caps = caps;
        hints.ep_mut().r#type = FI_EP_RDM;
        hints
    }

    pub(crate) fn meets(&self, need: Need) -> bool {
        match need {
            Need::Caps(caps) => (self.caps | self.extras) & caps == caps,
            Need::Weft => self.is_weft(),
            Need::Shm => self.is_weft() && self.link == "shm",
            Need::Tcp => self.is_weft() && self.link == "tcp",
            Need::Gpu => self.is_weft() && !self.memory.is_empty(),
            Need::StandIn => self.meets(Need::Gpu) && env::var_os("CUDA_STAND_IN").is_some(),
            Need::Libfabric2 => FI_MAJOR(weft_client::version()) >= 2,
            Need::Root => geteuid().is_root(),
            Need::Mounts => self.mounts,
        }
    }

    /// Those of `wanted` that it offers beside `base`.
    fn probe(&self, base: u64, wanted: &[u64]) -> u64 {
        let offers = |caps| {
            let mut hints = self.hints(base | caps);
            hints.tx_mut().msg_order = order_for(caps);
            hints.query().get().is_ok()
        };
        wanted.iter().fold(0, |found, cap| if offers(found | cap) { found | cap } else { found })
    }
}

/// The order on which cases rely: of sends, and with remote memory, of anything behind a write.
pub(super) fn order_for(caps: u64) -> u64 {
    let memory = caps & (FI_RMA | FI_ATOMIC) != 0;
    FI_ORDER_SAS | if memory { FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW } else { 0 }
}

/// Has a child answer, so that this process stays as it is.
fn ask(question: impl FnOnce() -> u64) -> u64 {
    let child = Child::spawn(|parent| parent.send_number(question()));
    let answer = child.recv_number();
    child.join();
    answer
}

fn default_variable(name: &str, value: &str) {
    if env::var_os(name).is_none() {
        sandbox::set_variable(name, value);
    }
}

fn prepare_environment(provider: &str) {
    for interface in ["FI_WEFT_IFACE", "FI_TCP_IFACE", "FI_NET_IFACE", "FI_SOCKETS_IFACE"] {
        default_variable(interface, "lo");
    }
    sandbox::set_variable("FI_LOG_PROV", &provider.replace(';', ","));
    // These would change what the cases expect.
    for name in ["FI_PROVIDER", "FI_WEFT_DISCONNECT", "FI_WEFT_STATS"] {
        sandbox::unset_variable(name);
    }
}

fn find_library() -> Result<(), String> {
    let built = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/release");
    let path = env::var("FI_PROVIDER_PATH").unwrap_or_else(|_| built.into());
    if !path.split(':').any(|folder| Path::new(folder).join(LIBRARY).exists()) {
        return Err(format!(
            "there is no {LIBRARY} in {path}: run `make`, or set FI_PROVIDER_PATH to its folder"
        ));
    }
    sandbox::set_variable("FI_PROVIDER_PATH", &path);
    Ok(())
}
