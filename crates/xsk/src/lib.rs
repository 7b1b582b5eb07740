//! AF_XDP sockets, UMEM and rings behind a safe batch API.
