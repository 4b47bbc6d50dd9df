//! Copies between raw pointers, each the fastest for its case.

#![allow(unsafe_code)]

use std::ptr;

/// `copy_nonoverlapping`, inlined for the lengths that fit in a slot. `READS` says that the source
/// is the shared side, whose lines are in another core's cache.
///
/// # Safety
///
/// `from` is valid for reads of `len` bytes, `to` is valid for writes of as many, and the two
/// ranges do not overlap.
#[inline(always)]
pub(super) unsafe fn plain<const READS: bool>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both ranges are valid for `len` bytes, and disjoint.
    unsafe { if len <= SHORT { short(from, to, len) } else { long::<READS>(from, to, len) } }
}

/// The longest copy that is made without a call.
const SHORT: usize = 32;

/// A copy of up to [`SHORT`] bytes. It panics on more.
///
/// # Safety
///
/// As for [`plain`].
#[inline(always)]
pub(super) unsafe fn short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both ranges are valid for `len` bytes and disjoint, and each arm's type is no longer.
    unsafe {
        match len {
            8..=16 => ends::<u64>(from, to, len),
            17..=SHORT => ends::<u128>(from, to, len),
            4..8 => ends::<u32>(from, to, len),
            2..4 => ends::<u16>(from, to, len),
            1 => ends::<u8>(from, to, len),
            _ => assert!(len == 0),
        }
    }
}

/// Two moves of a `T`, which may overlap, cover any length from its size to twice that.
///
/// # Safety
///
/// As for [`plain`]. `T` is an integer of at most `len` bytes.
#[inline(always)]
unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
    for at in [0, len - size_of::<T>()] {
        // SAFETY: a `T` at either end lies within the two valid ranges, and any bytes are a `T`.
        unsafe { to.add(at).cast::<T>().write_unaligned(from.add(at).cast::<T>().read_unaligned()) }
    }
}

/// # Safety
///
/// As for [`plain`].
#[inline(never)]
unsafe fn long<const READS: bool>(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= avx2::LONG {
        if *string::IS_FAST {
            // SAFETY: both ranges are valid for `len` bytes, and disjoint.
            return unsafe { string::copy(from, to, len) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: both ranges are valid for `len` bytes and disjoint, `len >= LONG`, and the
            // processor has AVX2.
            return unsafe { avx2::copy(from, to, len, READS && len >= avx2::HALVES) };
        }
    }
    // SAFETY: both ranges are valid for `len` bytes, and disjoint.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

/// Whether [`plain`] uses `rep movsb`, which writes whole lines without first fetching them.
pub(super) fn has_fast_strings() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *string::IS_FAST;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies with non-temporal stores, where the processor has them.
///
/// # Safety
///
/// `to` is valid for writes of all `lines`, does not overlap them, and is aligned to 64 bytes
/// unless there are none.
pub(super) unsafe fn non_temporal(lines: &[[u8; 64]], to: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: `to` is aligned and has room for `lines`, and the processor has AVX2.
        return unsafe { avx2::non_temporal(lines, to) };
    }
    // SAFETY: `to` has room for all bytes of `lines`, and does not overlap them.
    unsafe { plain::<false>(lines.as_ptr().cast(), to, lines.len() * 64) }
}

/// `rep movsb`. Whether libc uses it depends on its version, and on thresholds that were tuned for
/// private memory.
#[cfg(target_arch = "x86_64")]
mod string {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid;
    use std::sync::LazyLock;

    /// AMD's Zen 3 and 4, which claim fast strings but are better served by a loop.
    const SLOW_FAMILY: u32 = 0x19;

    /// Where `rep movsb` is fast, it writes lines that another core holds up to twice as fast as a
    /// loop.
    pub(super) static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has this leaf of `cpuid`.
        let signature = unsafe { __cpuid(1) }.eax;
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        is_x86_feature_detected!("ermsb") && family != SLOW_FAMILY
    });

    /// # Safety
    ///
    /// As for [`plain`](super::plain).
    #[inline(always)]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the instruction accesses exactly the two valid, disjoint ranges of `len` bytes,
        // since the ABI keeps the direction flag clear. x86 orders its stores before any later
        // store, such as the one that publishes the slot.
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

    /// Copies by aligned lines of the destination. With `halves`, it alternates between the two
    /// halves, which keeps more loads in flight.
    ///
    /// # Safety
    ///
    /// As for [`plain`](super::plain), and `len` is at least [`LONG`].
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, halves: bool) {
        // SAFETY: both ranges are valid for `len` bytes, and disjoint. Each line below ends within
        // `len`: the loop covers `first..first + 128 * pairs`, and `len` is at least 128.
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
    /// As for [`super::non_temporal`].
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn non_temporal(lines: &[[u8; 64]], to: *mut u8) {
        for (n, line) in lines.iter().enumerate() {
            for half in [0, 32] {
                // SAFETY: the load is within `line`. The store is within line `n` of `to`, and
                // aligned to 32 bytes as `to` is to 64. Nothing accesses the destination until the
                // `sfence` below has ordered these stores.
                unsafe {
                    let bytes = _mm256_loadu_si256(line[half..].as_ptr().cast());
                    _mm256_stream_si256(to.add(n * 64 + half).cast(), bytes);
                }
            }
        }
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has SSE.
        unsafe {
            _mm_sfence();
        }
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
            // SAFETY: `check` passes disjoint ranges of `len >= LONG` bytes, and the processor has
            // AVX2.
            check(&[avx2::LONG], |from, to, len| unsafe { avx2::copy(from, to, len, false) });
            // SAFETY: `check` passes disjoint ranges of `len >= HALVES` bytes, and the processor
            // has AVX2.
            check(&[avx2::HALVES], |from, to, len| unsafe { avx2::copy(from, to, len, true) });
        }
    }

    fn check(lengths: &[usize], copy: unsafe fn(*const u8, *mut u8, usize)) {
        let from: Vec<u8> = (0..9000).map(|n| (n % 251) as u8 + 1).collect();
        for len in lengths.iter().copied().flat_map(|least| least..least + 130) {
            for start in 0..64 {
                let mut to = vec![0; len + 128];
                // SAFETY: the two vectors are distinct, and each has `len` bytes from its pointer.
                unsafe { copy(from.as_ptr(), to[start..].as_mut_ptr(), len) };
                assert_eq!(to, [&[0; 64][..start], &from[..len], &[0; 128][start..]].concat());
            }
        }
    }
}
