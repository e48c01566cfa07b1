//! A TCP relay that adds a round trip: `bench-relay HOST:PORT MICROSECONDS`. It prints the loopback
//! port that it listens on.
//!
//! Only what the server sends is held back. No client can tell that from half the delay each way, and
//! it takes half the timers. They are the kernel's, as Tokio's count in whole milliseconds.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail};

const CHUNK: usize = 64 << 10;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [server, delay] = arguments.as_slice() else {
        bail!("usage: bench-relay HOST:PORT MICROSECONDS")
    };
    let delay = Duration::from_micros(delay.parse()?);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?.port());
    loop {
        let (client, server) = (listener.accept()?.0, TcpStream::connect(server)?);
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        thread::spawn(move || relay(&client, &server, delay));
    }
}

/// Reading never waits for a delay, so requests that overlap are not slowed by each other.
fn relay(mut client: &TcpStream, mut server: &TcpStream, delay: Duration) {
    let (hold, held) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = for_each_chunk(client, |chunk| server.write_all(chunk));
            let _ = server.shutdown(Shutdown::Write);
        });
        scope.spawn(move || {
            for_each_chunk(server, |chunk| {
                hold.send((Instant::now() + delay, chunk.to_vec())).map_err(io::Error::other)
            })
        });
        let _ = held.into_iter().try_for_each(|(due, chunk): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&chunk)
        });
        let _ = client.shutdown(Shutdown::Both);
    });
}

fn for_each_chunk(
    mut from: &TcpStream,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => take(&buffer[..count])?,
        }
    }
}
