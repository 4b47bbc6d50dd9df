//! Compares the declarations with libfabric's headers by compiling static assertions.
//!
//! `CC` and `CFLAGS` are honoured, so `CFLAGS=-I<dir>` checks against another release.

use std::env;
use std::io::Write;
use std::process::{Command, Stdio};

use crate::{domain, endpoint, eq, errno, fabric, info, prov, rma, trigger};

pub(crate) struct Constant {
    pub(crate) name: &'static str,
    pub(crate) value: u64,
    pub(crate) since: u32,
}

pub(crate) struct Struct {
    pub(crate) name: &'static str,
    pub(crate) size: usize,
    pub(crate) fields: &'static [Field],
}

pub(crate) struct Field {
    pub(crate) name: &'static str,
    pub(crate) offset: usize,
    pub(crate) ty: Type,
    pub(crate) since: u32,
}

pub(crate) enum Type {
    /// A Rust type and its size.
    Data(&'static str, usize),
    /// The Rust types of the arguments and of the result.
    Function(&'static [&'static str], &'static str),
}

const PRELUDE: &str = "
#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>
#include <rdma/providers/fi_log.h>
#define HEADERS FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
";

fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointee) = rust.strip_prefix("*mut") {
        return format!("{} *", c_type(pointee));
    }
    if let Some(pointee) = rust.strip_prefix("*const") {
        return format!("{} const *", c_type(pointee));
    }
    match rust {
        "c_char" | "c_int" | "c_void" => rust[2..].into(),
        "c_uint" => "unsigned".into(),
        "u8" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        "usize" => "size_t".into(),
        "isize" => "ssize_t".into(),
        "fi_addr_t" => rust.into(),
        _ => format!("struct {rust}"),
    }
}

/// An assertion that applies to headers of release `since` and later.
fn assertion(since: u32, condition: &str) -> String {
    format!("#if HEADERS >= {since}\n_Static_assert({condition}, \"{condition}\");\n#endif\n")
}

impl Constant {
    fn assertions(&self) -> String {
        let Self { name, value, since } = self;
        assertion(*since, &format!("(uint64_t)({name}) == {value}ull"))
    }
}

impl Struct {
    fn assertions(&self) -> String {
        let name = format!("struct {}", self.name);
        let newest = self.fields.iter().map(|field| field.since).max();
        let mut text = assertion(newest.unwrap_or(0), &format!("sizeof({name}) == {}", self.size));
        // Older headers end where the first later field begins.
        if let Some(tail) = self.fields.iter().find(|field| field.since > 0) {
            let size = format!("sizeof({name}) == {}", tail.offset);
            text += &assertion(0, &format!("HEADERS >= {} || {size}", tail.since));
        }
        for field in self.fields {
            let member = field.name.trim_start_matches("r#");
            let value = format!("(({name} *)0)->{member}");
            let has_type = |ty| format!("__builtin_types_compatible_p(__typeof__({value}), {ty})");
            let shape = match field.ty {
                Type::Data(ty, _) if ty.starts_with('*') => has_type(c_type(ty)),
                Type::Data(_, size) => format!("sizeof({value}) == {size}"),
                Type::Function(arguments, result) => {
                    let arguments: Vec<_> = arguments.iter().map(|ty| c_type(ty)).collect();
                    has_type(format!("{} (*)({})", c_type(result), arguments.join(", ")))
                }
            };
            let place = format!("offsetof({name}, {member}) == {}", field.offset);
            text += &assertion(field.since, &format!("{place} && {shape}"));
        }
        text
    }
}

/// Compiles assertions, and returns the compiler's complaints if it has any.
fn compile(assertions: &str) -> Result<(), String> {
    let mut compiler = Command::new(env::var("CC").unwrap_or("cc".into()))
        .args(env::var("CFLAGS").unwrap_or_default().split_whitespace())
        .args(["-w", "-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    let mut input = compiler.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || write!(input, "{PRELUDE}{assertions}"));
        compiler.wait_with_output().unwrap()
    });
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into()),
    }
}

#[test]
fn declarations_match_the_headers() {
    let constants = [
        domain::CONSTANTS,
        endpoint::CONSTANTS,
        eq::CONSTANTS,
        errno::CONSTANTS,
        fabric::CONSTANTS,
        info::CONSTANTS,
        prov::CONSTANTS,
        rma::CONSTANTS,
        trigger::CONSTANTS,
    ];
    let structs = [
        domain::STRUCTS,
        domain::TABLES,
        endpoint::STRUCTS,
        endpoint::TABLES,
        eq::STRUCTS,
        eq::TABLES,
        fabric::STRUCTS,
        fabric::TABLES,
        info::STRUCTS,
        prov::STRUCTS,
        rma::STRUCTS,
        rma::TABLES,
        trigger::STRUCTS,
    ];
    let constants = constants.into_iter().flatten().map(Constant::assertions);
    let structs = structs.into_iter().flatten().map(Struct::assertions);
    if let Err(complaints) = compile(&constants.chain(structs).collect::<String>()) {
        panic!("{complaints}");
    }
}

#[test]
fn a_wrong_declaration_is_caught() {
    let wrong = Constant { name: "FI_MSG", value: crate::FI_TAGGED, since: 0 };
    let complaints = compile(&wrong.assertions()).unwrap_err();
    assert!(complaints.contains("FI_MSG"), "{complaints}");
}
