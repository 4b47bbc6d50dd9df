//! Copies between raw pointers, each the fastest for its case.

#![allow(unsafe_code)]

use std::ptr;

/// `copy_nonoverlapping`, with no call for the lengths that fit in a slot. `READS` says that it is
/// the source whose lines are elsewhere.
///
/// # Safety
///
/// As for `copy_nonoverlapping`.
#[inline(always)]
pub(super) unsafe fn plain<const READS: bool>(from: *const u8, to: *mut u8, len: usize) {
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
        _ => unsafe { long::<READS>(from, to, len) },
    }
}

/// # Safety
///
/// As for `copy_nonoverlapping`.
#[inline(never)]
unsafe fn long<const READS: bool>(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= avx2::LONG {
        if *string::IS_FAST {
            // SAFETY: the caller's.
            return unsafe { string::copy(from, to, len) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the caller's, and the processor has the feature.
            return unsafe { avx2::copy(from, to, len, READS && len >= avx2::HALVES) };
        }
    }
    // SAFETY: the caller's.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

/// Whether [`plain`] writes a long run without first waiting for its lines, wherever they are.
pub(super) fn is_unhindered() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *string::IS_FAST;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Writes straight to memory, past the caches, where the processor can. It may call `midway` before
/// the line with the number `part`.
///
/// # Safety
///
/// `to` has room for `lines`, and is aligned to a line unless there are none. `midway` leaves that
/// room alone.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) unsafe fn to_memory(lines: &[[u8; 64]], to: *mut u8, part: usize, midway: impl Fn()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the caller's, and the processor has the feature.
        return unsafe { avx2::to_memory(lines, to, part, midway) };
    }
    // SAFETY: the caller's.
    unsafe { plain::<false>(lines.as_ptr().cast(), to, lines.len() * 64) }
}

/// `rep movsb`. Whether libc would use it depends on its version, and on rules made for private memory.
#[cfg(target_arch = "x86_64")]
mod string {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid;
    use std::sync::LazyLock;

    /// AMD's Zen 3 and 4, which claim fast strings but are better served by a loop.
    const SLOW_FAMILY: u32 = 0x19;

    /// Where it is, it writes lines that another core holds up to twice as fast as a loop does.
    pub(super) static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
        let signature = __cpuid(1).eax;
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        is_x86_feature_detected!("ermsb") && family != SLOW_FAMILY
    });

    /// # Safety
    ///
    /// As for `copy_nonoverlapping`.
    #[inline(always)]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's. The direction flag is clear, and no later store passes these.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    use std::ptr;

    /// From this length on, libc's copy may be `rep movsb` even where that is slow.
    pub(super) const LONG: usize = 2 << 10;

    /// From this length on, the halves of a copy are in pages of their own.
    pub(super) const HALVES: usize = 8 << 10;

    /// Copies by whole lines of the destination. Two `halves` at once keep more reads in flight.
    ///
    /// # Safety
    ///
    /// As for `copy_nonoverlapping`, and `len` is at least [`LONG`].
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, halves: bool) {
        // SAFETY: the caller's, and each line below ends within `len`.
        let line = |at: usize| unsafe { ptr::copy_nonoverlapping(from.add(at), to.add(at), 64) };
        let first = to.addr().wrapping_neg() % 64;
        let pairs = (len - first) / 128;
        let (step, apart) = if halves { (64, pairs * 64) } else { (128, 64) };
        line(0);
        for at in (0..pairs).map(|pair| first + pair * step) {
            line(at);
            line(at + apart);
        }
        line(len - 128);
        line(len - 64);
    }

    /// # Safety
    ///
    /// As for [`super::to_memory`].
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn to_memory(
        lines: &[[u8; 64]],
        to: *mut u8,
        part: usize,
        midway: impl Fn(),
    ) {
        for (n, line) in lines.iter().enumerate() {
            if n == part {
                midway();
            }
            for half in [0, 32] {
                // SAFETY: the caller's, and the fence below orders these stores like any others.
                unsafe {
                    let bytes = _mm256_loadu_si256(line[half..].as_ptr().cast());
                    _mm256_stream_si256(to.add(n * 64 + half).cast(), bytes);
                }
            }
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_is_copied_exactly() {
        check(&[0, 2047, 8191], plain::<true>);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn so_it_is_by_the_copies_of_other_processors() {
        check(&[avx2::LONG], string::copy);
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the caller's, and the processor has the feature.
            check(&[avx2::LONG], |from, to, len| unsafe { avx2::copy(from, to, len, false) });
            // SAFETY: the same.
            check(&[avx2::HALVES], |from, to, len| unsafe { avx2::copy(from, to, len, true) });
        }
    }

    fn check(lengths: &[usize], copy: unsafe fn(*const u8, *mut u8, usize)) {
        let from: Vec<u8> = (0..9000).map(|n| (n % 251) as u8 + 1).collect();
        for len in lengths.iter().copied().flat_map(|least| least..least + 130) {
            for start in 0..64 {
                let mut to = vec![0; len + 128];
                // SAFETY: both have `len` bytes from there.
                unsafe { copy(from.as_ptr(), to[start..].as_mut_ptr(), len) };
                assert_eq!(to, [&[0; 64][..start], &from[..len], &[0; 128][start..]].concat());
            }
        }
    }
}
