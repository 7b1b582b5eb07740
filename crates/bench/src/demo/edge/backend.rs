//! A backend: a very small HTTP server and a UDP echo, on ordinary sockets.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use anyhow::{Context, Result};
use twinpath_lab::Namespace;

use super::network::{ECHO_BACKEND_PORT, HTTP_BACKEND_PORT, is_blocked};
use super::tally::SharedTally;
use crate::harness::host::roomy_socket;

/// Asks a backend for its name.
pub const NAME_REQUEST: &str = "GET / HTTP/1.1\r\nHost: demo\r\nConnection: close\r\n\r\n";
/// Asks it to send back all that follows.
pub const ECHO_REQUEST: &str =
    "GET /echo HTTP/1.1\r\nHost: demo\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n";
pub const ECHO_RESPONSE: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n";

pub fn name_response(name: &str) -> String {
    let length = name.len();
    format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{name}")
}

/// Serves until the process ends. A failure here shows at the client, which counts it.
pub fn start(namespace: &Namespace, name: &'static str, tally: SharedTally) -> Result<()> {
    let listener = namespace
        .run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, HTTP_BACKEND_PORT)))
        .with_context(|| format!("backend {name} cannot listen"))?;
    thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            thread::spawn(move || answer(&stream, name));
        }
    });
    let socket = roomy_socket(namespace, (Ipv4Addr::UNSPECIFIED, ECHO_BACKEND_PORT))?;
    thread::spawn(move || echo(&socket, &tally));
    Ok(())
}

fn answer(mut stream: &TcpStream, name: &str) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") && reader.read_line(&mut request)? > 0 {}
    match request.as_str() {
        NAME_REQUEST => stream.write_all(name_response(name).as_bytes()),
        ECHO_REQUEST => {
            stream.write_all(ECHO_RESPONSE.as_bytes())?;
            io::copy(&mut reader, &mut stream).map(drop)
        }
        _ => stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"),
    }
}

fn echo(socket: &UdpSocket, tally: &SharedTally) -> io::Result<()> {
    let mut buffer = [0; 1500];
    loop {
        match socket.recv_from(&mut buffer)? {
            (_, SocketAddr::V4(from)) if is_blocked(*from.ip()) => {
                tally.update(|tally| tally.flood_at_backends += 1);
            }
            (length, from) => _ = socket.send_to(&buffer[..length], from)?,
        }
    }
}
