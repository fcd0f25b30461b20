//! Takes connections while the model loads and serves, and drains them when it is told to stop.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use futures::{Stream, StreamExt, stream};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;

use crate::connections::{Connection, Connections};
use crate::state::{Phase, State};
use crate::{Error, ModelSpec, Settings, guard, routes};

/// A connection is closed if it is idle, or dribbles its headers, for this long. Clients' pools give up theirs sooner.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A connection is closed if its client takes nothing of what it is sent for this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// The time that the last events get to reach their clients when the server stops.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit on a request's line and headers. It is also the most that a connection buffers in each direction.
const MAX_HEAD_BYTES: usize = 256 << 10;
/// Connections that wait to be accepted. Past this, a client's system tries again only after a second.
const BACKLOG: i32 = 4096;
/// The stack size of the server's threads. Templates and grammars recurse as deeply as a request nests.
const STACK_BYTES: usize = 16 << 20;

/// A socket that listens, and has loaded no model yet.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    state: Arc<State>,
}

impl Server {
    /// Binds the address. It refuses one that other machines can reach, unless there is a key or `allows_no_key` is
    /// set. There must be at least one model.
    pub fn bind(settings: Settings, models: Vec<ModelSpec>) -> Result<Self, Error> {
        let host = settings.host.trim_matches(['[', ']']);
        let port = settings.port;
        let cannot_listen = |why| Error::Listen(format!("{host} port {port}"), why);
        let addresses = Vec::from_iter(std::net::ToSocketAddrs::to_socket_addrs(&(host, port)).map_err(cannot_listen)?);
        let is_loopback = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
        // A name that is not this machine's own stands for a proxy or a tunnel, and so for its whole audience.
        let proxy = settings.hosts.iter().map(String::as_str).find(|name| !guard::is_local(name));
        let public_name = if is_loopback { proxy } else { Some(host) };
        if let Some(name) = public_name.filter(|_| settings.keys.is_empty() && !settings.allows_no_key) {
            return Err(Error::NoKey(name.to_owned()));
        }
        let listener = TcpListener::bind(&*addresses).map_err(cannot_listen)?;
        socket2::SockRef::from(&listener).listen(BACKLOG).map_err(cannot_listen)?;
        let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).map_err(cannot_listen)?;
        Ok(Self { listener, address, state: State::new(settings, models, is_loopback).into() })
    }

    /// Serves until SIGTERM or Ctrl-C. It answers 503 until the first model has been loaded.
    pub fn run(self) -> Result<(), Error> {
        // One thread is plenty for the sockets, and the model wants every core.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().thread_stack_size(STACK_BYTES).build();
        let runtime = runtime.map_err(Error::System)?;
        let state = self.state.clone();
        runtime.block_on(self.serve()).map_err(Error::System)?;
        // Threads that are still preparing a request are left to end with the process.
        runtime.shutdown_background();
        state.models.close();
        state.failure.get().map_or(Ok(()), |why| Err(Error::Model(why.clone())))
    }

    async fn serve(self) -> io::Result<()> {
        let Self { listener, address, state } = self;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let signals = signals()?;
        tracing::info!("listening on http://{address}");
        // A load that is interrupted is left to end with the process.
        let shared = state.clone();
        thread::Builder::new().stack_size(STACK_BYTES).spawn(move || keep_models(&shared))?;

        let connections = GracefulShutdown::new();
        tokio::select! {
            () = accept(&listener, &state, &connections) => {}
            () = drain(&state, signals) => {}
            () = state.reaches(Phase::Stopping) => {}
        }
        state.enter(Phase::Stopping);
        drop(listener);
        let _ = timeout(FLUSH_TIMEOUT, connections.shutdown()).await;
        Ok(())
    }
}

/// Loads the first model, opens the server, and then loads the others as they are asked for.
fn keep_models(state: &State) {
    let models = &state.models;
    match models.load_first() {
        Ok(how) if models.specs.len() == 1 => tracing::info!("serving {how}"),
        Ok(how) => {
            let others = Vec::from_iter(models.specs[1..].iter().map(|spec| &*spec.names[0])).join(", ");
            tracing::info!("serving {how}; on demand, also {others}");
        }
        Err(why) => return state.fail(why),
    }
    state.enter(Phase::Ready);
    models.swap_on_demand();
}

/// Serves each connection in a task of its own. It never returns.
async fn accept(listener: &tokio::net::TcpListener, state: &Arc<State>, shutdown: &GracefulShutdown) {
    let router = TowerToHyperService::new(routes::router(state.clone()));
    let mut connections = Connections::default();
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            // The process has no descriptor to spare.
            Err(_) if connections.close_oldest() => {
                tokio::task::yield_now().await;
                continue;
            }
            Err(_) => {
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // It only delays small writes if this fails.
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(WRITE_TIMEOUT));

        let connection = Connection::new();
        let router = router.clone();
        let shared_connection = connection.clone();
        let service = service_fn(move |mut request: hyper::Request<Incoming>| {
            shared_connection.touch();
            request.extensions_mut().insert(shared_connection.clone());
            router.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
        let task = tokio::spawn(shutdown.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service)));
        connections.add(&connection, task.abort_handle());
    }
}

/// Waits for a signal, and then until the requests have ended, their time is up or there is a second signal.
async fn drain(state: &State, mut signals: impl Stream + Unpin) {
    signals.next().await;
    state.enter(Phase::Draining);
    tracing::info!("stopping, once {} requests have ended", state.activity.count());
    tokio::select! {
        _ = timeout(state.settings.drain, state.activity.idle()) => {}
        _ = signals.next() => {}
    }
}

#[cfg(unix)]
fn signals() -> io::Result<impl Stream + Unpin> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen_for = |kind| signal(kind).map(|mut signal| stream::poll_fn(move |task| signal.poll_recv(task)));
    Ok(stream::select(listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?))
}

#[cfg(windows)]
fn signals() -> io::Result<impl Stream + Unpin> {
    tokio::signal::windows::ctrl_c().map(|mut signal| stream::poll_fn(move |task| signal.poll_recv(task)))
}
