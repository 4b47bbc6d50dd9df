//! Copies between raw pointers, each the fastest for its case.

#![allow(unsafe_code)]

use std::ptr;

/// `copy_nonoverlapping`, with no call for the lengths that fit in a slot.
///
/// # Safety
///
/// As for `copy_nonoverlapping`.
#[inline(always)]
pub(super) unsafe fn plain(from: *const u8, to: *mut u8, len: usize) {
    // Two moves of `N` bytes, which may overlap, cover any length from `N` to twice that.
    let ends = |n: usize| {
        // SAFETY: `n <= len`, so both moves are within the caller's ranges.
        unsafe {
            ptr::copy_nonoverlapping(from, to, n);
            ptr::copy_nonoverlapping(from.add(len - n), to.add(len - n), n);
        }
    };
    match len {
        8..=16 => ends(8),
        17..=32 => ends(16),
        4..8 => ends(4),
        2..4 => ends(2),
        1 => ends(1),
        0 => {}
        // SAFETY: the caller's.
        _ => unsafe { ptr::copy_nonoverlapping(from, to, len) },
    }
}

/// Writes straight to memory, past the caches.
///
/// # Safety
///
/// `to` has room for `lines`, and is aligned to a line unless there are none.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn to_memory(lines: &[[u8; 64]], to: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    // SAFETY: the caller's. Every x86-64 has SSE2, and the fence orders these stores like others.
    unsafe {
        for (n, line) in lines.iter().enumerate() {
            let (from, to) = (line.as_ptr().cast::<__m128i>(), to.add(n * 64).cast::<__m128i>());
            let parts = [0, 1, 2, 3].map(|part| _mm_loadu_si128(from.add(part)));
            (0..4).for_each(|part| _mm_stream_si128(to.add(part), parts[part]));
        }
        _mm_sfence();
    }
}

/// # Safety
///
/// `to` has room for `lines`.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn to_memory(lines: &[[u8; 64]], to: *mut u8) {
    // SAFETY: the caller's.
    unsafe { plain(lines.as_ptr().cast(), to, lines.len() * 64) }
}

/// Copies bytes that are in no cache. Two halves at once keep more reads in flight.
///
/// # Safety
///
/// As for `copy_nonoverlapping`.
pub(super) unsafe fn from_memory(from: *const u8, to: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn halves(from: *const u8, to: *mut u8, len: usize) {
        let half = len / 128 * 64;
        // SAFETY: the caller's, and every move ends within `len`.
        unsafe {
            for at in (0..half).step_by(64) {
                ptr::copy_nonoverlapping(from.add(at), to.add(at), 64);
                ptr::copy_nonoverlapping(from.add(half + at), to.add(half + at), 64);
            }
            ptr::copy_nonoverlapping(from.add(2 * half), to.add(2 * half), len - 2 * half);
        }
    }

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide(from: *const u8, to: *mut u8, len: usize) {
            // SAFETY: the caller's.
            unsafe { halves(from, to, len) }
        }
        // SAFETY: the caller's, and the processor has the feature.
        return unsafe { wide(from, to, len) };
    }
    // SAFETY: the caller's.
    unsafe { halves(from, to, len) }
}
