/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The state of a tracked connection, as the control code sees it too. */
#pragma once

#include <twinpath/table_layout.h>

enum session_state {
	/* Not evicted, but see session_has_lapsed(). With SESSION_REPLIED, the connection is established. */
	SESSION_ASSURED = TP_ASSURED,
	SESSION_REPLIED = 1 << 1,
	SESSION_FORWARD_DONE = 1 << 2, /* a FIN from the side that began it, or any RST */
	SESSION_REVERSE_DONE = 1 << 3, /* a FIN from the other side, or any RST */
	SESSION_ESTABLISHED = SESSION_ASSURED | SESSION_REPLIED,
	SESSION_CLOSED = SESSION_FORWARD_DONE | SESSION_REVERSE_DONE,
};

/* Where an IPv4 record with a source of its own has a word to spare. */
#define SESSION_NOTE_WORD 3

/* How long a session outlives its last packet, in seconds. */
struct session_timeouts {
	u32 tcp;
	u32 udp;
	u32 tcp_opening;
	u32 udp_opening;
	u32 tcp_half_closed;
	u32 tcp_closed;
	u32 icmp;
	u32 other;
	/* SESSION_GRAIN or zero: the low bits that are set in an established session's expiry. */
	u16 tcp_grain;
	u16 udp_grain;
	/* Action lines for each slot of the index, in 65536ths. Only a protocol with a grain has any. */
	u32 line_scale;
};

#define SESSION_GRAIN 15

/* What one direction of an established IPv4 session does: see session_line.h. */
struct session_action {
	u64 tag;
	u64 addresses; /* the source, and above it the destination */
	u64 to_addresses;
	u32 ports_be;
	u32 to_ports_be;
};

struct session_line {
	struct session_action way[2];
};

/* Each is of two records, and rises whenever their actions cease to hold. */
struct session_epochs {
	u32 of_pair[2];
};

/* Of the last packets on a CPU, how many in a row could have no action. More CPUs than this share. */
#define SESSION_RUNS 256

struct session_run {
	u64 packets;
	u64 unused[7];
};
