//! Keeps the library mapped to the end: libfabric unloads it at exit, while threads may be in it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
