/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the benchmark gives its BPF programs. */
#pragma once

#include <twinpath/types.h>

/* All that differs between the benchmark's packets: these bytes, from BENCH_FIELDS_OFFSET on. */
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
