//! The handles by which peers map a device's allocations.
//!
//! A handle may be the number of a descriptor, which means another allocation once it is closed. A peer
//! opens it only when it comes to a message, and by then the provider may have revoked it. So there is
//! one handle for each allocation, and every send in that allocation holds it too.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use hashbrown::HashMap;

use super::driver::Extent;
use crate::error::Result;
use crate::sync::lock;

type Exported = (Vec<u8>, Box<dyn Any + Send>);

#[derive(Default)]
pub(super) struct Handle(Mutex<Option<Exported>>);

impl Handle {
    pub(super) fn get_or_export(
        &self,
        export: impl FnOnce() -> Result<Exported>,
    ) -> Result<Vec<u8>> {
        let mut known = lock(&self.0);
        let exported = known.take().map_or_else(export, Ok)?;
        Ok(known.insert(exported).0.clone())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handle")
    }
}

#[derive(Default)]
pub(super) struct Handles(Mutex<HashMap<Extent, Weak<Handle>>>);

impl Handles {
    pub(super) fn of(&self, extent: &Extent) -> Arc<Handle> {
        let mut handles = lock(&self.0);
        handles.get(extent).and_then(Weak::upgrade).unwrap_or_else(|| {
            if handles.len() == handles.capacity() {
                handles.retain(|_, handle| handle.strong_count() > 0);
                let live = handles.len();
                handles.reserve(live);
            }
            let handle = Arc::default();
            handles.insert(extent.clone(), Arc::downgrade(&handle));
            handle
        })
    }
}
