//! The daemon's own metrics.

twinpath_core::metrics! {
    INFO = "info" [name, version]
        "The instance's name and version. Always 1.";
    START_TIME = "start_time_seconds" []
        "When the instance started, in Unix time.";
    HEALTHY = "healthy" []
        "1 if /healthz succeeds.";
    READY = "ready" []
        "1 if /readyz succeeds.";
    CONTROL_STALL = "control_stall_seconds" []
        "The time since the control thread's last round.";
    UNSAVED = "unsaved_files" []
        "Files of the instance's state that cannot be written.";
    RELOAD_FAILURES = "reload_failures_total" []
        "Reloads that failed.";
    OMITTED = "omitted_series" []
        "Series left out, as a metric has too many.";

    PACKETS = "packets_total" [interface, engine, verdict]
        "Packets, by the engine that gave the verdict.";
    DROPS = "dropped_packets_total" [interface, function, reason]
        "Dropped packets, in both engines.";
    EVENTS = "events_total" [interface, function, event]
        "What functions count besides drops.";
    LOST = "lost_packets_total" [interface, reason]
        "Packets lost on their way to a worker or from one.";
    LINUX_FORWARDS = "linux_forwards" [interface]
        "1 while Linux forwards some or all of the interface's packets in twinpath's place.";
    HOST_FILTER = "host_filter_info" [interface, kind, name, bypassed]
        "A filter of the host's that forwarded packets meet. `twinpath status` says how to get the fast path back. Always 1.";

    INTERFACE_UP = "interface_up" [interface]
        "1 if the interface is there, is up and has a carrier.";
    PORT_ACTIVE = "port_active" [interface, port]
        "1 if a bond or a VLAN device sends by this port beneath it.";
    INTERFACE_INFO = "interface_info" [interface, xdp, sockets]
        "The modes of XDP and of the sockets. Always 1.";
    REQUESTED = "placement_requested" [interface, placement]
        "1 for the placement that was asked for.";
    ACTIVE = "placement_active" [interface, placement]
        "1 for the placement that holds.";
    MOVES = "placement_moves_total" [interface]
        "Changes of the active placement.";

    REDIRECTED = "queue_redirected_packets_total" [interface, queue]
        "Packets that XDP sent to the queue's socket.";
    SOCKET_DROPS = "socket_dropped_packets_total" [interface, queue, reason]
        "Packets that the AF_XDP socket dropped.";
    SOCKET_EMPTY = "socket_ring_empty_total" [interface, queue, ring]
        "Times that the kernel found a ring of the socket empty.";
    TAKEOVERS = "watchdog_takeovers_total" [interface, queue]
        "Times that XDP stood in for a stalled worker.";
    TAKEN_OVER = "watchdog_packets_total" [interface, queue]
        "Packets that XDP handled for a stalled worker.";
    HOLDING = "watchdog_active" [interface, queue]
        "1 while XDP stands in for a stalled worker.";
    WORKER_CPU = "worker_cpu_seconds_total" [cpu]
        "The time that the worker on this CPU has run.";

    ENTRIES = "table_entries" [function, table]
        "Live entries.";
    MAX_ENTRIES = "table_max_entries" [function, table]
        "The room for entries.";
    EVICTIONS = "table_evictions_total" [function, table]
        "Entries that a full table gave up.";
    PRESSURE = "pressure" [function, resource]
        "1 if the table, the ports or a cap has evicted or refused a flow in the last minute.";
}
