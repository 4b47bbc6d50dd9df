//! A server and three clients in processes of their own, one of which is killed.
//!
//! Each client has a long text shouted back, and then joins a meeting, whose replies the server
//! defers until all have come or left. The server kills the first to come, and learns of the death.

use std::collections::HashMap;
use std::env;
use std::process::Command;

use weft_transport::aio::{Endpoint, Request};
use weft_transport::{Address, Config, Disconnect};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 3;

/// The methods.
const SHOUT: u64 = 0;
const MEET: u64 = 1;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let endpoint = Endpoint::open(&Config::new([127, 0, 0, 1].into()))?;
    match env::var("RPC_SERVER") {
        Ok(server) => client(&endpoint, server.parse()?).await?,
        Err(_) => server(&endpoint).await?,
    }
    endpoint.close(Disconnect::Notify).await;
    Ok(())
}

async fn client(endpoint: &Endpoint, server: Address) -> Result {
    let (loud, text) = endpoint.call(server, SHOUT, "weft ".repeat(200_000)).await?;
    assert_eq!(loud, text.to_uppercase().as_bytes());

    let (news, _) = endpoint.call(server, MEET, std::process::id().to_le_bytes()).await?;
    println!("{} hears: {}", endpoint.address(), String::from_utf8(news)?);
    Ok(())
}

async fn server(endpoint: &Endpoint) -> Result {
    let mut departures = endpoint.departures();
    let mut command = Command::new(env::current_exe()?);
    command.env("RPC_SERVER", endpoint.address().to_string());
    let mut children = HashMap::new();
    for _ in 0..CLIENTS {
        let child = command.spawn()?;
        children.insert(child.id(), child);
    }

    let (mut waiting, mut lost) = (HashMap::<Address, Request>::new(), 0);
    while lost == 0 || waiting.len() + lost < CLIENTS {
        // Whichever branch loses is dropped, and that loses neither a request nor a departure.
        tokio::select! {
            request = endpoint.accept() => {
                let mut request = request?;
                if request.method() == SHOUT {
                    tokio::spawn(shout(request));
                    continue;
                }
                let pid = u32::from_le_bytes(request.body().await?[..].try_into()?);
                if children.len() == CLIENTS {
                    let mut victim = children.remove(&pid).ok_or("a stranger has come")?;
                    victim.kill()?;
                    victim.wait()?;
                }
                waiting.insert(request.source(), request);
            }
            Some(departure) = departures.next() => {
                let cause = departure.cause.ok_or("a client left before the meeting")?;
                println!("{} is lost: {cause}", departure.peer);
                let request = waiting.remove(&departure.peer).ok_or("it had not come")?;
                assert!(request.reply("too late").await.is_err());
                lost += 1;
            }
        }
    }

    for request in waiting.into_values() {
        request.reply(format!("{} of {CLIENTS} have met", CLIENTS - lost)).await?;
    }
    for _ in &children {
        assert_eq!(departures.next().await.map(|it| it.cause), Some(None), "they leave in order");
    }
    for child in children.values_mut() {
        assert!(child.wait()?.success());
    }
    Ok(())
}

async fn shout(mut request: Request) -> Result {
    let mut text = request.body().await?;
    text.make_ascii_uppercase();
    request.reply(text).await?;
    Ok(())
}
