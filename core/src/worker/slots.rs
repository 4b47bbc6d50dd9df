//! A worker's endpoints, each at an address that never changes, so that its C object can point to it.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use hashbrown::HashMap;

use crate::endpoint::state::EndpointId;

/// It owns its values as boxes would. They are raw pointers, since a box claims to be the only one.
pub(super) struct Slots<T> {
    /// Each value, with its index in `awake` if it is there.
    all: HashMap<EndpointId, (NonNull<T>, Option<usize>)>,
    awake: Vec<(NonNull<T>, EndpointId)>,
}

// SAFETY: it owns the values, which are `Send`.
unsafe impl<T: Send> Send for Slots<T> {}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { all: HashMap::new(), awake: Vec::new() }
    }
}

impl<T> Slots<T> {
    /// The pointer is valid until the value is removed, for use while this is not otherwise borrowed.
    pub(super) fn insert(&mut self, id: EndpointId, value: Box<T>) -> NonNull<T> {
        self.all.entry(id).or_insert_with(|| (NonNull::from(Box::leak(value)), None)).0
    }

    pub(super) fn remove(&mut self, id: EndpointId) -> Option<Box<T>> {
        self.set_awake(id, false);
        // SAFETY: `insert` leaked the box, and neither `all` nor `awake` has it any more.
        self.all.remove(&id).map(|(value, _)| unsafe { Box::from_raw(value.as_ptr()) })
    }

    /// Takes over the values of `other`, whose IDs are distinct from these.
    pub(super) fn absorb(&mut self, other: &mut Self) {
        let offset = self.awake.len();
        let moved = other.all.drain();
        self.all.extend(moved.map(|(id, (value, at))| (id, (value, at.map(|at| at + offset)))));
        self.awake.append(&mut other.awake);
    }

    pub(super) fn contains(&self, id: EndpointId) -> bool {
        self.all.contains_key(&id)
    }

    #[inline]
    pub(super) fn get(&mut self, id: EndpointId) -> Option<&mut T> {
        // SAFETY: this owns the value, and is borrowed exclusively for as long as the result.
        self.all.get_mut(&id).map(|(value, _)| unsafe { value.as_mut() })
    }

    pub(super) fn set_awake(&mut self, id: EndpointId, awake: bool) {
        let Some((value, index)) = self.all.get_mut(&id) else { return };
        if awake && index.is_none() {
            *index = Some(self.awake.len());
            self.awake.push((*value, id));
        } else if let Some(index) = index.take_if(|_| !awake) {
            self.awake.swap_remove(index);
            if let Some(moved) = self.awake.get(index).and_then(|(_, id)| self.all.get_mut(id)) {
                moved.1 = Some(index);
            }
        }
    }

    /// The awake value, if there is just one.
    #[inline(always)]
    pub(super) fn only_awake(&mut self) -> Option<&mut T> {
        let [(value, _)] = &mut self.awake[..] else { return None };
        // SAFETY: as in `get`.
        Some(unsafe { value.as_mut() })
    }

    #[inline(always)]
    pub(super) fn awake(&mut self) -> impl ExactSizeIterator<Item = &mut T> {
        // SAFETY: as in `get`, and no value is listed twice.
        self.awake.iter_mut().map(|(value, _)| unsafe { value.as_mut() })
    }
}

impl<T> Drop for Slots<T> {
    fn drop(&mut self) {
        // SAFETY: `insert` leaked each box, and nothing uses the pointers after this.
        self.all.values().for_each(|(value, _)| drop(unsafe { Box::from_raw(value.as_ptr()) }));
    }
}
