//! Whether a GPU's memory can be sent, and by which path.

use anyhow::Result;
use weft_cuda::tool;

use super::finding::Finding;
use super::trial::{self, Environment};
use crate::settings::{self, HMEM};

const CHECK: &str = "gpu";

fn describe() -> Result<String> {
    let ((major, minor), names) = (tool::version()?, tool::names()?);
    Ok(format!("the driver has CUDA {major}.{minor}, and shows {}", names.join(", ")))
}

/// Unless the user has switched device memory on, or `insists`, it is no fault to have none.
pub(super) fn check(environment: &Environment, insists: bool) -> Finding {
    let wanted = insists || settings::is_on(HMEM);
    let found = match describe() {
        Ok(found) if wanted => found,
        Ok(found) => return Finding::ok(CHECK, format!("unused without {HMEM}=yes; {found}")),
        Err(cause) if wanted => {
            let remedy = "install NVIDIA's driver, and check that `nvidia-smi` shows a GPU";
            return Finding::failed(CHECK, cause.to_string(), remedy);
        }
        Err(_) => return Finding::ok(CHECK, "unused: there is no CUDA driver with a GPU"),
    };
    let environment = [environment.as_slice(), &[(HMEM, "yes".into())]].concat();
    let outcome = trial::exchange(&environment, &["--gpu"]);
    let path = outcome.and_then(|it| Ok((it.mapped, it.remarks.join("\n"), it.link()?)));
    match path {
        Ok((true, ..)) => Finding::ok(
            CHECK,
            format!("{found}\nlocal peers map long messages; all else is staged"),
        ),
        Ok((false, remarks, link)) if remarks.is_empty() => Finding::ok(
            CHECK,
            format!("{found}\nmessages are staged through the host, over {link}"),
        ),
        Ok((false, remarks, _)) => Finding::warning(
            CHECK,
            format!("{found}\n{remarks}"),
            "let the ranks of a host see each other's GPUs and processes",
        ),
        Err(error) => {
            Finding::failed(CHECK, format!("{found}\n{error:#}"), format!("unset {HMEM}"))
        }
    }
}
