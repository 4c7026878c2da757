//! `headgate-pace PORT RATE SECONDS KEYS` sends GETs to a loopback port on a fixed schedule, and
//! prints how many got a 200 and their 99th percentile in microseconds.
//!
//! Latency counts from when a request was due, so a stall shows in every request that it delays.

use std::{
    error::Error,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

const CONNECTIONS: u32 = 32;

fn main() -> Result<(), Box<dyn Error>> {
    let numbers: Vec<u32> =
        std::env::args().skip(1).map(|arg| arg.parse()).collect::<Result<_, _>>()?;
    let [port, rate, seconds, keys] = numbers[..] else {
        return Err("usage: headgate-pace PORT RATE SECONDS KEYS".into());
    };
    let (port, start) = (u16::try_from(port)?, Instant::now() + Duration::from_millis(100));
    let connections: Vec<_> = (0..CONNECTIONS)
        .map(|first| {
            let numbers = (first..rate * seconds).step_by(CONNECTIONS as usize);
            let schedule = numbers
                .map(move |number| (start + Duration::from_secs(1) * number / rate, number % keys));
            thread::spawn(move || send(port, schedule))
        })
        .collect();
    let mut latencies = Vec::new();
    for connection in connections {
        latencies.extend(connection.join().map_err(|_| "a connection's thread panicked")??);
    }
    latencies.sort();
    let p99 = latencies.get(latencies.len() * 99 / 100).ok_or("no request got a 200")?;
    println!("{} {}", latencies.len(), p99.as_micros());
    Ok(())
}

fn send(port: u16, schedule: impl Iterator<Item = (Instant, u32)>) -> io::Result<Vec<Duration>> {
    let mut stream = BufReader::new(TcpStream::connect(("127.0.0.1", port))?);
    stream.get_ref().set_read_timeout(Some(Duration::from_secs(10)))?;
    let mut latencies = Vec::new();
    for (due, key) in schedule {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        stream.get_mut().write_all(
            format!("GET / HTTP/1.1\r\nHost: app\r\nX-Api-Key: paced-{key}\r\n\r\n").as_bytes(),
        )?;
        let head: Vec<String> = stream
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let length = head
            .iter()
            .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        stream.read_exact(&mut vec![0; length.ok_or(io::ErrorKind::InvalidData)?])?;
        if head[0].contains(" 200 ") {
            latencies.push(due.elapsed());
        }
    }
    Ok(latencies)
}
