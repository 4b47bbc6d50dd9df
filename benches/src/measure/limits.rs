//! What two pinned threads can do with no library between them.

use std::hint::black_box;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Barrier;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Instant;

use anyhow::Result;

use super::time_iteration;
use crate::benchmark::Trial;
use crate::report::{Metric, Unit};
use crate::{Options, cpu};

const COPY_BYTES: usize = 1 << 20;

/// A cache line, with the neighbour that the prefetcher would pair it with.
#[derive(Default)]
#[repr(align(128))]
struct Line {
    stamp: AtomicU64,
    payload: AtomicU64,
}

pub(crate) fn all(options: &Options) -> Vec<Trial<'_>> {
    let trial = |name, unit, run: fn(u64) -> Result<f64>, figure: fn(f64) -> f64| {
        let run = move |_: &_| Ok(vec![figure(time_iteration(options, run)?)]);
        Trial::new(None, [Metric::new(name, unit)], run)
    };
    vec![
        trial("a cache line, one way", Unit::Microseconds, cache_line, |s| s / 2.0),
        trial("a loopback socket, one way", Unit::Microseconds, socket, |s| s / 2.0),
        trial("a ring of 8 B messages", Unit::MillionsPerSecond, ring, f64::recip),
        trial("memcpy of 1 MiB", Unit::GigabytesPerSecond, copy, |s| COPY_BYTES as f64 / s),
    ]
}

/// Runs `side` on two processors at once, and gives the seconds of the one that it tells to measure.
fn on_two_cpus(side: impl Fn(bool) -> io::Result<()> + Sync) -> Result<f64> {
    let (cpus, barrier) = (cpu::allowed()?, Barrier::new(2));
    let awake = AtomicU64::new(0);
    let run = |index: usize| -> Result<f64> {
        // A thread that could not be pinned still runs, or the other would wait for ever.
        let pinned = cpu::pin(cpus[index]);
        barrier.wait();
        awake.fetch_add(1, Relaxed);
        while awake.load(Relaxed) < 2 {}
        let start = Instant::now();
        side(index == 0)?;
        pinned.map(|()| start.elapsed().as_secs_f64())
    };
    let [measured, other] = thread::scope(|scope| {
        let threads = [0, 1].map(|index| scope.spawn(move || run(index)));
        threads.map(|thread| thread.join().expect("neither side panics"))
    });
    other.and(measured)
}

fn cache_line(round_trips: u64) -> Result<f64> {
    let (ping, pong) = (Line::default(), Line::default());
    on_two_cpus(|measures| {
        for stamp in 1..=round_trips {
            if measures {
                ping.stamp.store(stamp, Release);
                while pong.stamp.load(Acquire) != stamp {}
            } else {
                while ping.stamp.load(Acquire) != stamp {}
                pong.stamp.store(stamp, Release);
            }
        }
        Ok(())
    })
}

/// A line for each message. The measuring side reads, and publishes its cursor four times a lap.
fn ring(messages: u64) -> Result<f64> {
    const SLOTS: u64 = 256;
    let slots: Vec<_> = (0..SLOTS).map(|_| Line::default()).collect();
    let read = Line::default();
    on_two_cpus(|measures| {
        let mut room = SLOTS;
        for stamp in 1..=messages {
            let slot = &slots[(stamp % SLOTS) as usize];
            if measures {
                while slot.stamp.load(Acquire) != stamp {}
                black_box(slot.payload.load(Relaxed));
                if stamp % (SLOTS / 4) == 0 {
                    read.stamp.store(stamp, Release);
                }
            } else {
                while stamp > room {
                    room = read.stamp.load(Acquire) + SLOTS;
                }
                slot.payload.store(stamp, Relaxed);
                slot.stamp.store(stamp, Release);
            }
        }
        Ok(())
    })
}

fn socket(round_trips: u64) -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let ends = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_nonblocking(true)?;
    }
    on_two_cpus(|measures| {
        let (mut end, mut byte) = (&ends[usize::from(measures)], [0]);
        for _ in 0..round_trips {
            if measures {
                end.write_all(&byte)?;
            }
            while let Err(error) = end.read_exact(&mut byte) {
                if error.kind() != ErrorKind::WouldBlock {
                    return Err(error);
                }
            }
            if !measures {
                end.write_all(&byte)?;
            }
        }
        Ok(())
    })
}

fn copy(copies: u64) -> Result<f64> {
    let (from, mut to) = (vec![1_u8; COPY_BYTES], vec![2_u8; COPY_BYTES]);
    let start = Instant::now();
    for _ in 0..copies {
        black_box(&mut to).copy_from_slice(black_box(&from));
    }
    Ok(start.elapsed().as_secs_f64())
}
