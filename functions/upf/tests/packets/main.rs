//! The `upf` function and its slow path, packet by packet, in both engines.

mod adoption;
mod bad_input;
mod buffering;
mod build;
mod captures;
mod cores;
mod detection;
mod guards;
mod loops;
mod meters;
mod rig;
mod signalling;
mod tables;
mod threads;
mod tunnels;
