//! A domain: the settings that its endpoints open and close by.

use std::io::{self, Write};
use std::net::SocketAddr;

use weft_core::{EndpointConfig, Errno, Interface, Params, Result};
use weft_transport::{Disconnect, JobKey};

use crate::convert::Context;
use crate::endpoint::Endpoint;
use crate::settings::Settings;
use crate::{directory, errno};

/// `FI_WEFT_VAL_DISCONNECT`: 1 to notify peers at close, 0 to force them off.
const VAL_DISCONNECT: i32 = 1 << 31 | 0x3ef << 16 | 1;

pub(crate) struct Domain {
    settings: Settings,
}

impl Domain {
    fn listen(&self, wanted: &EndpointConfig<'_>, address: SocketAddr) -> Result<Context> {
        let mut config = self.settings.config.clone();
        config.listen = address;
        if let Some(key) = wanted.auth_key {
            config.key = JobKey::new(key);
        }
        Context::open(&config).map_err(|error| {
            let place = match config.ports.as_ref().filter(|_| config.listen.port() == 0) {
                Some(ports) => format!(
                    "{} with FI_WEFT_PORTS={}-{}",
                    config.listen.ip(),
                    ports.start(),
                    ports.end()
                ),
                None => config.listen.to_string(),
            };
            errno::code(error).because(format_args!("cannot open an endpoint at {place}: {error}"))
        })
    }
}

impl weft_core::Domain for Domain {
    type Endpoint = Endpoint;

    fn open(params: &Params, interface: &Interface) -> Result<Self> {
        let mut settings = Settings::read(params)?;
        settings.config.interface = interface.address;
        Ok(Self { settings })
    }

    fn endpoint(&mut self, wanted: &EndpointConfig<'_>) -> Result<Endpoint> {
        let mut context = self.listen(wanted, wanted.address)?;
        // To a peer that names receive contexts, it has only the first.
        directory::publish(&mut context, std::iter::empty());
        Ok(Endpoint::new(context, wanted.purpose))
    }

    fn contexts(&mut self, wanted: &EndpointConfig<'_>, count: usize) -> Result<Vec<Endpoint>> {
        let mut contexts = vec![self.listen(wanted, wanted.address)?];
        while contexts.len() < count {
            let mut context = self.listen(wanted, SocketAddr::new(wanted.address.ip(), 0))?;
            context.set_alias(contexts[0].address());
            contexts.push(context);
        }
        let ports: Vec<_> =
            contexts.iter().map(|it| SocketAddr::from(it.address()).port()).collect();
        directory::publish(&mut contexts[0], ports.into_iter());
        Ok(contexts.into_iter().map(|context| Endpoint::new(context, wanted.purpose)).collect())
    }

    fn close_endpoints(&mut self, endpoints: Vec<Endpoint>) {
        // The first goes last: to a peer, its departure is that of the whole.
        let contexts = endpoints.into_iter().rev().map(|endpoint| endpoint.context).collect();
        let stats = Context::close_all(contexts, self.settings.disconnect);
        if self.settings.stats {
            // One write, so that the lines of many ranks do not mix.
            let lines =
                stats.iter().flatten().map(|(link, counters)| format!("weft {link} {counters}\n"));
            _ = io::stderr().write_all(lines.collect::<String>().as_bytes());
        }
    }

    fn set_val(&mut self, name: i32, value: i32) -> Result<()> {
        known(name)?;
        self.settings.disconnect = match value {
            0 => Disconnect::Force,
            1 => Disconnect::Notify,
            _ => {
                let accepts = "it accepts 1 (notify) or 0 (force)";
                let cause = format!("FI_WEFT_VAL_DISCONNECT={value} is not valid: {accepts}");
                return Err(Errno::INVAL.because(cause));
            }
        };
        Ok(())
    }

    fn get_val(&self, name: i32) -> Result<i32> {
        known(name).map(|()| i32::from(self.settings.disconnect == Disconnect::Notify))
    }
}

fn known(name: i32) -> Result<()> {
    if name == VAL_DISCONNECT {
        return Ok(());
    }
    Err(Errno::INVAL
        .because(format_args!("{name:#x} is not FI_WEFT_VAL_DISCONNECT, the only value")))
}
