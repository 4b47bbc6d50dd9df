//! The driver as a task of tokio.

use std::future::poll_fn;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;
use std::{io, mem};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::{task, time};

use super::driver::Driver;
use super::endpoint::Endpoint;
use super::error::Error;
use crate::{Config, Disconnect, Stats, Wait};

impl Endpoint {
    /// Starts to listen, and spawns the driver. The endpoint closes when the runtime shuts down.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has I/O and time enabled.
    pub fn open(config: &Config) -> Result<Self, Error> {
        let (endpoint, driver) = Self::with_driver(config)?;
        #[allow(unsafe_code)]
        // SAFETY: an `OwnedFd` is open, and the same, for as long as it lives.
        let watch =
            |fd: OwnedFd| Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?);
        let fd = driver.as_fd().try_clone_to_owned().and_then(watch);
        let errno = |error: io::Error| error.raw_os_error().unwrap_or(libc::ESHUTDOWN);
        let fd = fd.map_err(|error| Error::Open(crate::Error::Os(errno(error))))?;
        // A runtime without timers should panic here, and not in the task.
        drop(time::sleep(Duration::ZERO));
        task::spawn(run(driver, fd));
        Ok(endpoint)
    }

    /// [`blocking_close`](Self::blocking_close), on a thread that may block.
    pub async fn close(&self, how: Disconnect) -> Stats {
        let endpoint = self.clone();
        // It fails only if the runtime is shutting down, and that closes the endpoint too.
        task::spawn_blocking(move || endpoint.blocking_close(how)).await.unwrap_or_default()
    }
}

async fn run(mut driver: Driver, fd: AsyncFd<OwnedFd>) {
    while let Some(wait) = poll_fn(|cx| Poll::Ready(driver.turn(cx.waker()))).await {
        match wait {
            // Unlike a task that wakes itself, this lets all else run first, even `block_on`'s future.
            Wait::Busy => task::yield_now().await,
            Wait::Sleep(limit) => sleep(&fd, limit.unwrap_or(Duration::MAX)).await,
        }
    }
}

/// Waits for an event, for the time, or for any other wake-up of the task.
async fn sleep(fd: &AsyncFd<OwnedFd>, limit: Duration) {
    let (mut timer, mut slept) = (pin!(time::sleep(limit)), false);
    poll_fn(|cx| {
        if let Poll::Ready(event) = fd.poll_read_ready(cx) {
            event.into_iter().for_each(|mut event| event.clear_ready());
        } else if !mem::replace(&mut slept, true) {
            return timer.as_mut().poll(cx);
        }
        Poll::Ready(())
    })
    .await;
}
