//! The request threads. Each runs its own single-threaded runtime and accepts on its own socket,
//! so a connection never moves between cores.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::{Builder, Handle},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    counters::{Counters, Fault},
    drain::Drain,
};

/// Past this, a new connection is closed at once.
const MAX_CONNECTIONS: usize = 100_000;
const BACKLOG: i32 = 4096;
/// What a client has sent counts toward the cgroup's limit from the moment that it is accepted. So
/// only this many are accepted before they get to run, and be charged for or turned away.
const ACCEPTS_PER_TURN: u64 = 8;
/// Frees the connections of clients that vanished without closing them.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

pub struct Workers {
    drain: &'static Drain,
    counters: &'static Counters,
    runtimes: Vec<Handle>,
    stop: CancellationToken,
    /// Counts the threads that still have their runtimes.
    running: TaskTracker,
}

impl Workers {
    pub fn start(
        drain: &'static Drain,
        counters: &'static Counters,
        threads: usize,
    ) -> io::Result<Self> {
        let (stop, running) = (CancellationToken::new(), TaskTracker::new());
        let start = |_| start_thread_until("requests", stop.clone(), running.token());
        let runtimes = (0..threads).map(start).collect::<io::Result<_>>()?;
        Ok(Self { drain, counters, runtimes, stop, running })
    }

    /// Returns once every task of the request threads has been dropped, and its connection closed.
    pub async fn stop(self) {
        self.stop.cancel();
        self.running.close();
        self.running.wait().await;
    }

    /// Calls `serve` for each connection to `address` until draining begins. Returns the bound address.
    pub fn listen<F>(
        &self,
        mut address: SocketAddr,
        serve: impl Fn(TcpStream, SocketAddr) -> F + Clone + Send + 'static,
    ) -> io::Result<SocketAddr>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        for (index, runtime) in self.runtimes.iter().enumerate() {
            let _entered = runtime.enter();
            let socket = bind(address, index > 0)?;
            // Set only after the first bind, so that a port in use is still an error.
            socket.set_reuse_port(self.runtimes.len() > 1)?;
            let listener = listen(socket)?;
            address = listener.local_addr()?;
            let (drain, counters, serve) = (self.drain, self.counters, serve.clone());
            runtime.spawn(async move {
                for count in 1_u64.. {
                    let (stream, peer) = tokio::select! {
                        biased;
                        accepted = accept(&listener) => accepted,
                        () = drain.begun() => break,
                    };
                    if drain.tasks() < MAX_CONNECTIONS {
                        // Boxed, or spawning would copy it several times.
                        drain.spawn(Box::pin(serve(stream, peer)));
                    } else {
                        counters.fault(Fault::TooManyConnections);
                    }
                    if count % ACCEPTS_PER_TURN == 0 {
                        tokio::task::yield_now().await;
                    }
                }
            });
        }
        Ok(address)
    }
}

/// A thread with a runtime of its own, which lasts as long as the process.
pub fn start_thread(name: &str) -> io::Result<Handle> {
    start_thread_until(name, CancellationToken::new(), ())
}

/// `kept` is dropped after the runtime and its tasks.
fn start_thread_until(
    name: &str,
    stop: CancellationToken,
    kept: impl Send + 'static,
) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(2).build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name.into()).spawn(move || {
        runtime.block_on(stop.run_until_cancelled(keep_giving_back_memory()));
        runtime.shutdown_background();
        drop(kept);
    })?;
    Ok(handle)
}

/// The allocator returns freed memory only when it is called, so an idle thread would otherwise
/// stay at its peak.
pub fn give_back_memory() {
    mimalloc::collect(false);
}

/// Returns all freed memory at once, which is slow. Use it on a thread that has just freed a lot.
pub fn give_back_all_memory() {
    mimalloc::collect(true);
}

async fn keep_giving_back_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        give_back_memory();
    }
}

/// A listener on the calling thread's runtime.
pub fn listen_here(address: SocketAddr) -> io::Result<TcpListener> {
    listen(bind(address, false)?)
}

/// Waits out errors such as a full descriptor table.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// `[::]` takes both address families, or IPv4 alone on a kernel without IPv6.
fn bind(address: SocketAddr, joins_others: bool) -> io::Result<Socket> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind(([0, 0, 0, 0], address.port()).into(), joins_others);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(joins_others)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn listen(socket: Socket) -> io::Result<TcpListener> {
    // Accepted sockets inherit these, which saves system calls on each connection.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_nonblocking(true)?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
