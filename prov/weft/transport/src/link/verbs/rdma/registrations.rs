//! The program's memory that is registered with one device.
//!
//! Nothing tells weft that memory was unmapped, so nothing is cached by address. A registration
//! lasts as long as the program's region, or else for one transfer.

use std::cell::OnceCell;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use tracing::{info, warn};

use crate::link::api::{BufferAttr, Local, RemoteBuffer};
use crate::link::verbs::VerbsError;
use crate::link::verbs::ibv::{MemoryRegion, ProtectionDomain, Rights};
use crate::{Lease, MemoryKind, Registration, Right, Window};

/// A device soon gives a freed rkey to another registration, and a peer may still have it. So each
/// window gets device addresses that nothing has had, from here up, where no process has memory.
const FIRST_WINDOW: u64 = 1 << 62;

/// A window keeps its offset within a page, and within a huge page so that the device can map those.
const HUGE_PAGE: u64 = 2 << 20;

/// Whose work requests reach a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Ours,
    /// The peer reads it.
    Peers,
}

/// A buffer that the device can reach while this lives.
pub(crate) struct Registered {
    pub(crate) region: Arc<MemoryRegion>,
    pub(crate) addresses: Range<u64>,
}

impl Registered {
    /// How a peer names it.
    pub(crate) fn remote(&self) -> RemoteBuffer {
        RemoteBuffer { address: self.addresses.start, rkey: self.region.rkey() }
    }
}

/// Each registration is tried once, when it is first needed.
struct Region {
    /// For the program's own operations, by [`Use`]. Those under way keep it alive.
    local: [OnceCell<Option<Arc<MemoryRegion>>>; 2],
    /// For peers' accesses. It is not shared, so that dropping it revokes them.
    window: OnceCell<Option<MemoryRegion>>,
    addresses: Range<u64>,
    lease: Lease,
}

pub(crate) struct Registrations {
    regions: HashMap<Registration, Region>,
    /// All of the process's memory, if the device has on-demand paging. Peers may not use it.
    on_demand: OnceCell<Option<Arc<MemoryRegion>>>,
    /// The shortest buffer that is registered for one transfer.
    min_len: usize,
    next_window: u64,
    tally: Tally,
    pd: Arc<ProtectionDomain>,
}

#[derive(Default)]
struct Tally {
    made: u64,
    warned: bool,
}

impl Tally {
    fn note(&mut self, result: Result<MemoryRegion, VerbsError>) -> Option<MemoryRegion> {
        match &result {
            Ok(_) => self.made += 1,
            Err(why) if !mem::replace(&mut self.warned, true) => {
                warn!("copying long messages and accesses that cannot be registered: {why}")
            }
            Err(_) => {}
        }
        result.ok()
    }
}

fn addresses(local: &mut Local<'_>) -> Range<u64> {
    let start = local.address();
    start..start + local.len() as u64
}

impl Registrations {
    pub(crate) fn new(pd: &Arc<ProtectionDomain>, min_len: usize) -> Self {
        let (regions, on_demand, tally) = Default::default();
        Self { regions, on_demand, min_len, next_window: FIRST_WINDOW, tally, pd: pd.clone() }
    }

    /// The number of registrations so far.
    pub(crate) fn count(&self) -> u64 {
        self.tally.made
    }

    pub(crate) fn adopt(&mut self, lease: Lease) {
        let (local, window) = Default::default();
        let addresses = addresses(&mut Local::IntoShared(lease.cells()));
        self.regions.entry(lease.registration).or_insert(Region {
            local,
            window,
            addresses,
            lease,
        });
    }

    /// Once this returns, no peer's access reaches the region. A send that is under way can still be read.
    pub(crate) fn forget(&mut self, region: Registration) {
        self.regions.remove(&region);
    }

    /// Whether [`register`](Self::register) would be worth trying.
    pub(crate) fn suits(&mut self, mut local: Local<'_>, attr: BufferAttr) -> bool {
        local.len() >= self.min_len || self.lasting(&mut local, attr, Use::Ours).is_some()
    }

    /// A registration of `local`, unless it is better copied.
    pub(crate) fn register(
        &mut self,
        mut local: Local<'_>,
        attr: BufferAttr,
        by: Use,
    ) -> Option<Registered> {
        if attr.memory != MemoryKind::Host {
            return None;
        }
        let addresses = addresses(&mut local);
        let region = self.lasting(&mut local, attr, by).or_else(|| {
            let rights = Rights {
                local_write: !matches!(local, Local::From(_)),
                remote_read: by == Use::Peers,
            };
            let pays = local.len() >= self.min_len;
            pays.then(|| self.tally.note(self.pd.register(addresses.clone(), rights)))?
                .map(Arc::new)
        })?;
        Some(Registered { region, addresses })
    }

    /// A registration that covers `local`, and outlasts its transfer.
    fn lasting(
        &mut self,
        local: &mut Local<'_>,
        attr: BufferAttr,
        by: Use,
    ) -> Option<Arc<MemoryRegion>> {
        let named = attr.registration.and_then(|name| self.of_region(local, name, by));
        named.or_else(|| {
            let whole = || {
                let whole = self.pd.register_on_demand().ok()?;
                info!("the RDMA device pages in memory on demand");
                Some(Arc::new(whole))
            };
            (by == Use::Ours).then(|| self.on_demand.get_or_init(whole).clone())?
        })
    }

    /// The name is only the program's word, so the buffer must lie in that region.
    fn of_region(
        &mut self,
        local: &mut Local<'_>,
        name: Registration,
        by: Use,
    ) -> Option<Arc<MemoryRegion>> {
        let region = self.regions.get(&name)?;
        let (part, whole) = (addresses(local), &region.addresses);
        if part.start < whole.start || whole.end < part.end {
            return None;
        }
        let register = || {
            let remote_read = by == Use::Peers;
            let with =
                |local_write| self.pd.register(whole.clone(), Rights { local_write, remote_read });
            // Memory that is mapped for reading alone can still be the source of a write.
            let registered =
                if remote_read { with(false) } else { with(true).or_else(|_| with(false)) };
            self.tally.note(registered).map(Arc::new)
        };
        let registered = region.local[by as usize].get_or_init(register).clone()?;
        (registered.is_writable || matches!(local, Local::From(_))).then_some(registered)
    }

    pub(crate) fn expose(&mut self, window: &Window) -> Option<RemoteBuffer> {
        self.adopt(window.lease.clone());
        let region = self.regions.get(&window.lease.registration)?;
        let register = || {
            let whole = &region.addresses;
            let address = self.next_window + whole.start % HUGE_PAGE;
            let end = address.checked_add(whole.end - whole.start)?;
            let next = end.checked_next_multiple_of(HUGE_PAGE)?;
            let rights = [window.read, window.write].map(|right| right != Right::Denied);
            let registered =
                self.tally.note(self.pd.register_window(&region.lease, address, rights))?;
            self.next_window = next;
            Some(registered)
        };
        let registered = region.window.get_or_init(register).as_ref()?;
        Some(RemoteBuffer { address: registered.address, rkey: registered.rkey() })
    }
}
