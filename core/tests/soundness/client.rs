//! The client's safe functions check what they rely on.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use weft_client::sys::*;
use weft_client::{Av, Cq, Domain, Endpoint, Error, Fabric, Info};

fn freed() -> *mut u8 {
    let mut bytes = std::hint::black_box(vec![b'x'; 64]);
    bytes.as_mut_ptr()
}

#[test]
fn addresses_are_not_read_past_their_slice() {
    let (info, fabric) = crate::discover();
    let domain = Domain::open(&fabric, &info).unwrap();
    let av = Av::open(&domain, Default::default()).unwrap();
    let one = av.lookup(av.insert_service("127.0.0.1", "7").unwrap()).unwrap();
    assert_eq!(av.insert_many(&one, &mut [0; 1000]), Err(Error(FI_EINVAL)));
    assert_eq!(av.insert(&one[..4]), Err(Error(FI_EINVAL)));
    assert_eq!(av.insert_as(&[], 0), Err(Error(FI_EINVAL)));
    assert_eq!(av.describe(&one[..4]), None);
    assert_eq!(av.insert_many(&one.repeat(2), &mut [0; 2]), Ok(2));
}

#[test]
fn a_forged_pointer_in_an_info_is_neither_followed_nor_freed() {
    let forgeries: [fn(&mut Info); 5] = [
        |info| info.src_addrlen = 1 << 20,
        |info| info.dest_addr = freed().cast(),
        |info| info.tx_attr = std::ptr::null_mut(),
        |info| info.ep_mut().auth_key = freed(),
        |info| info.fabric_mut().name = Info::hints("gone").fabric().prov_name,
    ];
    for forge in forgeries {
        let (mut info, fabric) = crate::discover();
        let domain = Domain::open(&fabric, &info).unwrap();
        forge(&mut info);
        let errors = [
            info.query().get().err(),
            Fabric::open(&info).err(),
            Domain::open(&fabric, &info).err(),
            Endpoint::open(&domain, &info).err(),
        ];
        assert_eq!(errors, [Some(Error(FI_EINVAL)); 4]);
        assert!(catch_unwind(AssertUnwindSafe(|| info.source().to_vec())).is_err());
    }
}

#[test]
fn stale_error_data_is_not_read() {
    let (info, fabric) = crate::discover();
    let domain = Domain::open(&fabric, &info).unwrap();
    let cq: Cq = Cq::open(&domain, Default::default()).unwrap();
    let error = fi_cq_err_entry { prov_errno: FI_ETRUNC, ..Default::default() };
    let stale = fi_cq_err_entry { err_data: freed().cast(), ..error };
    assert_eq!(cq.describe(&stale).unwrap(), cq.describe(&error).unwrap());
}

/// The framework is thread safe at every level, so this asks a fabric that only notes the level.
#[test]
fn a_domain_that_safe_code_can_share_is_thread_safe() {
    thread_local!(static LEVEL: Cell<u32> = const { Cell::new(0) });
    unsafe extern "C" fn domain(
        _: *mut fid_fabric,
        info: *mut fi_info,
        _: *mut *mut fid_domain,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the client passes a valid `fi_info`.
        LEVEL.set(unsafe { (*(*info).domain_attr).threading });
        -FI_ENODATA
    }
    let mut ops = (fi_ops::ENOSYS, fi_ops_fabric { domain: Some(domain), ..fi_ops_fabric::ENOSYS });
    let fid = fid { ops: &raw mut ops.0, ..Default::default() };
    let mut raw = fid_fabric { fid, ops: &raw mut ops.1, api_version: 0 };
    // SAFETY: the structure and its tables outlive the fabric.
    let fabric = unsafe { Fabric::from_raw(NonNull::from(&mut raw)) };
    let mut info = Info::hints("any");
    info.domain_mut().threading = FI_THREAD_DOMAIN;
    assert_eq!(Domain::open(&fabric, &info).err(), Some(Error(FI_ENODATA)));
    assert_eq!(LEVEL.get(), FI_THREAD_SAFE);
}
