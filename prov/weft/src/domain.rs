//! A domain: the settings that its endpoints open and close by.

use std::io::{self, Write};

use weft_core::{EndpointConfig, Errno, Interface, Params, Result};
use weft_transport::{Context, Disconnect, JobKey};

use crate::endpoint::Endpoint;
use crate::errno;
use crate::settings::Settings;

/// `FI_WEFT_VAL_DISCONNECT`: 1 to notify peers at close, 0 to force them off.
const VAL_DISCONNECT: i32 = 1 << 31 | 0x3ef << 16 | 1;

pub(crate) struct Domain {
    settings: Settings,
}

impl weft_core::Domain for Domain {
    type Endpoint = Endpoint;

    fn open(params: &Params, interface: &Interface) -> Result<Self> {
        let mut settings = Settings::read(params)?;
        settings.config.interface = interface.address;
        Ok(Self { settings })
    }

    fn endpoint(&mut self, wanted: &EndpointConfig<'_>) -> Result<Endpoint> {
        let mut config = self.settings.config.clone();
        config.listen = wanted.address;
        if let Some(key) = wanted.auth_key {
            config.key = JobKey::new(key);
        }
        let context = Context::open(&config).map_err(|error| {
            let place = match config.ports.as_ref().filter(|_| config.listen.port() == 0) {
                Some(ports) => format!(
                    "{} with FI_WEFT_PORTS={}-{}",
                    config.listen.ip(),
                    ports.start(),
                    ports.end()
                ),
                None => config.listen.to_string(),
            };
            errno::code(error).because(format_args!("cannot listen at {place}: {error}"))
        })?;
        Ok(Endpoint::new(context))
    }

    fn close_endpoint(&mut self, endpoint: Endpoint) {
        let stats = endpoint.context.close(self.settings.disconnect);
        if self.settings.stats {
            // One write, so that the lines of many ranks do not mix.
            let lines = stats.iter().map(|(link, counters)| format!("weft {link} {counters}\n"));
            _ = io::stderr().write_all(lines.collect::<String>().as_bytes());
        }
    }

    fn set_val(&mut self, name: i32, value: i32) -> Result<()> {
        known(name)?;
        self.settings.disconnect = match value {
            0 => Disconnect::Force,
            1 => Disconnect::Notify,
            _ => {
                return Err(
                    Errno::INVAL.because("FI_WEFT_VAL_DISCONNECT is 1 (notify) or 0 (force)")
                );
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
