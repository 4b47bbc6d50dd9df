//! The elements on which atomics work.

use std::ffi::c_uint;

use weft_client::Atomic;
use weft_client::sys::*;

/// The atomic for cases that need any: a sum of 64-bit words.
pub(crate) const SUM: Atomic = Atomic { datatype: FI_UINT64, op: FI_SUM };

/// The bytes of a datatype, or 1 if there is no such type.
pub(crate) fn element_size(datatype: c_uint) -> usize {
    match datatype {
        FI_INT16 | FI_UINT16 | FI_FLOAT16 | FI_BFLOAT16 => 2,
        FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
        FI_INT64 | FI_UINT64 | FI_DOUBLE | FI_FLOAT_COMPLEX => 8,
        FI_INT128 | FI_UINT128 | FI_DOUBLE_COMPLEX | FI_LONG_DOUBLE => 16,
        FI_LONG_DOUBLE_COMPLEX => 32,
        _ => 1,
    }
}
