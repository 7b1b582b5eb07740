/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the benchmark gives its BPF programs. */
#pragma once

#include <twinpath/types.h>

/* All that differs between the benchmark's packets: these bytes, from BENCH_FIELDS_OFFSET on.
 * In IPv6 they are the source. */
#define BENCH_FIELDS_OFFSET 22

struct bench_fields {
	u8 ttl;
	u8 protocol;
	u16 checksum;
	u32 src_be;
	u32 dst_be;
	u16 sport_be;
	u16 dport_be;
};

/*
 * For a function that moves the frame's head, which must then be put back for every packet. It may
 * overwrite the first BENCH_HEAD_SIZE bytes.
 */
#define BENCH_HEAD_SIZE 96

struct bench_original {
	u64 head[BENCH_HEAD_SIZE / 8];
	u32 length;
	u32 fields_offset;
};

/* The TEID's place in a G-PDU over IPv4. In a plain UDP packet that is payload. */
#define BENCH_TEID_OFFSET 46

/* TCP's sequence number. Its flags are in the TEID's place. */
#define BENCH_SEQUENCE_OFFSET 38

struct bench_subscriber {
	struct bench_fields fields;
	u32 teid_be;
	u32 sequence_be;
};

/* The driver reads the clock once in this many packets. */
#define BENCH_LAP 4096
#define BENCH_MAX_LAPS 256

struct bench_cursor {
	u64 packets; /* of this run */
	u32 next;
	u32 count;
	u64 lap_start_ns[BENCH_MAX_LAPS];
};

/* The baselines' key: as short as a 5-tuple can be, since the kernel hashes every byte of it. */
struct baseline_key {
	u32 src_be;
	u32 dst_be;
	u32 ports_be;
	u32 protocol;
};

struct baseline_prefix {
	u32 length;
	u8 address[16];
};

struct baseline_rule {
	u64 hits;
	u64 drops;
};

struct baseline_session {
	u32 src_be;
	u32 dst_be;
	u32 ports_be;
	u32 seen;
};

/* The backends have consecutive addresses. */
struct baseline_service {
	u32 first_backend;
	u16 backends;
	u16 port_be;
};
