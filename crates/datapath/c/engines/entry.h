/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The native code that Rust calls. Rust is generated from it. */
#pragma once

#include <twinpath/platform/batch.h>
#include <twinpath/table_layout.h>

#include "../core/lower_layout.h"

/*
 * Runs `count` frames from `first` on through `stages`: ingress, unless they have their headers
 * already, then the functions, then egress.
 */
void tp_run_chain(struct tp_batch *batch, u32 first, u32 count, const struct tp_instance *stages,
		  u32 stage_count);
/* Before and after it, on the first `count` frames of a lower device: see core/lower.h. */
void tp_enter_lower(struct tp_batch *batch, u32 count, const struct tp_lower *lower, u32 number,
		    struct tp_arrival *arrivals);
void tp_leave_lower(struct tp_batch *batch, u32 count, const struct tp_arrival *arrivals, u32 port);
/* Of a frame that has been through it: an enum tp_fate. */
u32 tp_fate_of(const struct tp_frame *frame);

struct tp_bytes {
	const u8 *start;
	u32 length;
};

/* As struct virtio_net_hdr. */
struct tp_offload {
	u8 flags;
	u8 gso_type;
	u16 header_length;
	u16 gso_size;
	u16 checksum_start;
	u16 checksum_offset;
};

struct tp_merged {
	struct tp_offload offload;
	u8 headers[14 + 40 + 60]; /* Ethernet, IPv6, and TCP with the most options */
};

/* How many frames from the first on can be one. If several, their payloads follow `merged`. */
u32 tp_merge(const struct tp_bytes *frames, u32 count, bool with_udp, struct tp_merged *merged);

u32 tp_control_seconds(u64 ns);
u64 tp_control_hash(const struct tp_seed *seed, const struct tp_flow *flow);

/* A table, as the control code holds it. */
struct tp_table_handle {
	struct tp_instance arrays; /* head, index and records, at TP_HANDLE_ARRAYS */
	u32 owner;
	u32 more_lines; /* that a plain record has after its first */
	bool holds_sessions;
};

#define TP_HANDLE_ARRAYS 1

/* What the control code sees of a live record. */
struct tp_entry {
	struct tp_hit hit;
	struct tp_flow key[2];
	u32 state;
	u32 expiry;
};

bool tp_control_get(const struct tp_table_handle *handle, const struct tp_flow *key, u32 now,
		    struct tp_entry *entry);
/* Reads the first live record from `index` on. */
bool tp_control_next(const struct tp_table_handle *handle, u32 index, u32 now,
		     struct tp_entry *entry);
/* `second` is a session's reverse key; of a plain record, its source address is the value. */
enum tp_insert_result tp_control_insert(const struct tp_table_handle *handle,
					const struct tp_flow *key, const struct tp_flow *second,
					u32 state, u32 expiry, u32 now);
/* Inserts a plain record, which has room for `words` of value. */
enum tp_insert_result tp_control_add(const struct tp_table_handle *handle,
				     const struct tp_flow *key, const u64 *value, u32 words,
				     u32 state, u32 expiry, u32 now);
/* Inserts a record of another table of the same kind, which has the same aliases. */
enum tp_insert_result tp_control_copy(const struct tp_table_handle *handle,
				      const struct tp_entry *entry, u32 now);
/* These two fail only if the record has ended its life meanwhile. */
bool tp_control_remove(const struct tp_table_handle *handle, const struct tp_entry *entry);
bool tp_control_set_state(const struct tp_table_handle *handle, const struct tp_entry *entry,
			  u32 state);
/* Leaves a record only its second key. False if it had lost the first already. */
bool tp_control_release_key(const struct tp_table_handle *handle, const struct tp_entry *entry);
/* Frees the locks and records that `owner` held when it died, and gives their number. */
u32 tp_control_repair(const struct tp_table_handle *handle, u32 owner);
