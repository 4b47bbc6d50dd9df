//! A domain: the settings that its endpoints open and close by.

use std::io::{self, Write};
use std::net::SocketAddr;

use tracing::error;
use weft_core::{EndpointConfig, Errno, Interface, Params, Process, Result, Standby};
use weft_transport::{Disconnect, Error, JobKey, Stats};

use crate::convert::Context;
use crate::endpoint::Endpoint;
use crate::settings::{Settings, rails};
use crate::{cm, directory, errno, mpi};

/// `FI_WEFT_VAL_DISCONNECT`: 1 to notify peers at close, 0 to force them off.
const VAL_DISCONNECT: i32 = 1 << 31 | 0x3ef << 16 | 1;

pub(crate) struct Domain {
    settings: Settings,
}

impl Domain {
    fn listen(&self, wanted: &EndpointConfig<'_>, address: SocketAddr) -> Result<Context> {
        let mut config = self.settings.config.clone();
        config.listen = address;
        config.recycles &= matches!(wanted.purpose, weft_core::Purpose::Unconnected);
        if let Some(key) = wanted.auth_key {
            config.key = JobKey::new(key);
        }
        cm::open(wanted.purpose, &config).map_err(|error| {
            let place = match config.ports.as_ref().filter(|_| config.listen.port() == 0) {
                Some(ports) => format!(
                    "{} with FI_WEFT_PORTS={}-{}",
                    config.listen.ip(),
                    ports.start(),
                    ports.end()
                ),
                None => config.listen.to_string(),
            };
            // A port that the program named is its own affair.
            if error == Error::Os(libc::EADDRINUSE) && config.listen.port() == 0 {
                error!("no port is free at {place}; give FI_WEFT_PORTS one for each endpoint on this host");
            }
            errno::code(error).because(format_args!("cannot open an endpoint at {place}: {error}"))
        })
    }
}

impl weft_core::Domain for Domain {
    type Endpoint = Endpoint;

    fn open(params: &Params, interface: &Interface) -> Result<Self> {
        let mut settings = Settings::read(params)?;
        weft_core::set_quiet(settings.quiet);
        settings.config.interface = interface.address;
        rails::choose(params, &mut settings.config)?;
        settings.config.peers_are_up = Process::current().rank.is_some() && mpi::is_loaded();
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
        self.begin_close(endpoints)();
    }

    fn begin_close(&mut self, endpoints: Vec<Endpoint>) -> Box<dyn FnOnce()> {
        let Settings { disconnect, stats: prints, .. } = self.settings;
        Box::new(move || {
            // The first goes last: to a peer, its departure is that of the whole.
            let contexts = endpoints.into_iter().rev().map(|endpoint| endpoint.context).collect();
            let stats = Context::close_all(contexts, disconnect);
            if prints {
                print(&stats);
            }
        })
    }

    fn standby(&self) -> Standby {
        self.settings.standby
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

fn print(stats: &[Stats]) {
    let Process { rank, host, pid, .. } = Process::current();
    let rank = rank.map_or("-".into(), |rank| rank.to_string());
    let line =
        |(link, counters)| format!("weft {link} {counters} rank={rank} host={host} pid={pid}\n");
    // One write, so that the lines of many ranks do not mix.
    _ = io::stderr().write_all(stats.iter().flatten().map(line).collect::<String>().as_bytes());
}

fn known(name: i32) -> Result<()> {
    if name == VAL_DISCONNECT {
        return Ok(());
    }
    Err(Errno::INVAL
        .because(format_args!("{name:#x} is not FI_WEFT_VAL_DISCONNECT, the only value")))
}
