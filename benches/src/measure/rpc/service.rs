//! The service: it answers a request with its first 8 bytes, and an empty one with its processor time.
//!
//! On a socket, a frame is a length and the bytes. Each is one write, and reads are buffered.

use std::net::Ipv4Addr;
use std::process;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;
use weft_transport::aio::Endpoint;
use weft_transport::{Address, Config, LinkKind};

use crate::provider::Missing;

#[derive(Clone, Copy)]
pub(super) enum Carrier {
    Weft(LinkKind),
    Unix,
    Tcp,
}

impl FromStr for Carrier {
    type Err = anyhow::Error;

    fn from_str(provider: &str) -> Result<Self> {
        Ok(match provider {
            "weft" => Self::Weft(LinkKind::Shm),
            "weft tcp" => Self::Weft(LinkKind::Tcp),
            "tokio-unix" => Self::Unix,
            "tokio-tcp" => Self::Tcp,
            _ => bail!(Missing("calls are measured on weft, tokio-unix and tokio-tcp".into())),
        })
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

type Socket = BufReader<Box<dyn Stream>>;

fn buffered(stream: impl Stream + 'static) -> Socket {
    BufReader::new(Box::new(stream))
}

fn open(link: LinkKind) -> Result<Endpoint> {
    let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
    config.links = vec![link];
    Ok(Endpoint::open(&config)?)
}

fn answer(request: &[u8]) -> [u8; 8] {
    request.first_chunk().copied().unwrap_or_else(|| {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        (time.tv_sec * 1_000_000_000 + time.tv_nsec).to_le_bytes()
    })
}

async fn read_frame(socket: &mut Socket, into: &mut Vec<u8>) -> Result<()> {
    into.resize(socket.read_u32_le().await? as usize, 0);
    Ok(socket.read_exact(into).await.map(drop)?)
}

fn frame(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

pub(super) async fn serve(carrier: Carrier) -> Result<()> {
    let mut body = Vec::new();
    let mut socket = match carrier {
        Carrier::Weft(link) => {
            let endpoint = open(link)?;
            println!("{}", endpoint.address());
            loop {
                let mut request = endpoint.accept().await?;
                body = request.body_into(body).await?;
                request.reply(answer(&body)).await?;
            }
        }
        Carrier::Unix => {
            let name = format!("weft-bench-{}", process::id());
            let listener = UnixListener::bind(format!("\0{name}"))?;
            println!("{name}");
            buffered(listener.accept().await?.0)
        }
        Carrier::Tcp => {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            println!("{}", listener.local_addr()?);
            let (stream, _) = listener.accept().await?;
            stream.set_nodelay(true)?;
            buffered(stream)
        }
    };
    let mut reply = frame(&[0; 8]);
    while read_frame(&mut socket, &mut body).await.is_ok() {
        reply[4..].copy_from_slice(&answer(&body));
        socket.write_all(&reply).await?;
    }
    Ok(())
}

pub(super) struct Client(Connection);

enum Connection {
    Weft(Endpoint, Address),
    Socket(Socket),
}

impl Client {
    pub(super) async fn connect(carrier: Carrier, address: &str) -> Result<Self> {
        Ok(Self(match carrier {
            Carrier::Weft(link) => Connection::Weft(open(link)?, address.parse()?),
            Carrier::Unix => {
                Connection::Socket(buffered(UnixStream::connect(format!("\0{address}")).await?))
            }
            Carrier::Tcp => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Connection::Socket(buffered(stream))
            }
        }))
    }

    /// Keeps `window` calls in flight, until `count` times as many are done. On weft each is a task's.
    /// A socket keeps their order, and so needs neither tasks nor a table of calls.
    pub(super) async fn calls(&mut self, size: usize, window: usize, count: u64) -> Result<()> {
        const BYTE: u8 = 7;
        match &mut self.0 {
            Connection::Weft(endpoint, server) => {
                let task = |_| {
                    let (endpoint, server, mut request) =
                        (endpoint.clone(), *server, vec![BYTE; size]);
                    async move {
                        for _ in 0..count {
                            let reply;
                            (reply, request) = endpoint.call(server, 0, request).await?;
                            ensure!(reply == [BYTE; 8], "a reply is wrong");
                        }
                        Ok(())
                    }
                };
                (0..window).map(task).collect::<JoinSet<_>>().join_all().await.into_iter().collect()
            }
            Connection::Socket(socket) => {
                let (request, mut reply) = (frame(&vec![BYTE; size]), Vec::new());
                let (window, calls) = (window as u64, window as u64 * count);
                for step in 0..calls + window {
                    if step >= window {
                        read_frame(socket, &mut reply).await?;
                        ensure!(reply == [BYTE; 8], "a reply is wrong");
                    }
                    if step < calls {
                        socket.write_all(&request).await?;
                    }
                }
                Ok(())
            }
        }
    }

    /// The processor time that the server has used.
    pub(super) async fn server_time(&mut self) -> Result<Duration> {
        let mut reply = Vec::new();
        match &mut self.0 {
            Connection::Weft(endpoint, server) => reply = endpoint.call(*server, 0, "").await?.0,
            Connection::Socket(socket) => {
                socket.write_all(&frame(&[])).await?;
                read_frame(socket, &mut reply).await?;
            }
        }
        Ok(Duration::from_nanos(u64::from_le_bytes(reply[..].try_into()?)))
    }
}
