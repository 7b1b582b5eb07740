/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * All that a function built outside knows of the engines. In such a build this file takes the place
 * of engine.h and platform/batch.h, so the engines' own structs are free to change.
 *
 * Built files depend on these structs, and on those that frozen.h pins. A struct may grow at its
 * end. If new builds need what was added, TP_INTERFACE rises, and older twinpaths refuse them.
 *
 * The BPF half is an object with the function
 *     int tp_outside_run(struct xdp_md *, void *packet, void *lane)
 * which gives TP_NEXT, TP_DROP or TP_BOUNCE. The loader fills its sections .rodata.settings and
 * .rodata.outside (a tp_stage), and its maps: tp_outside_counters, and those of its tables and arrays.
 *
 * The native half is a shared library with a `struct tp_function` named tp_outside.
 */
#pragma once

#include <twinpath/types.h>

#define TP_INTERFACE 1

#define TP_OWNER_KERNEL 0x40000000
#define TP_STAGE_REPLAY 1

struct tp_stage {
	u32 flags;
	u32 ports;
};

struct tp_lane {
	u64 number;
};

struct tp_frame {
	u8 *start;
	u8 *end;
	u8 *floor;
	u32 missing;
	u32 verdict;
	u32 tx_queue;
	struct tp_packet packet;
};

struct tp_batch {
	struct tp_stage stage;
	struct tp_lane *lane;
	u32 owner;
	u32 active_count;
	struct tp_frame **active;
	struct tp_frame *frames; /* the first of them only */
};

struct tp_array_info {
	const char *name;
	u32 element_size;
};

struct tp_counter_info {
	const char *name;
	bool drops;
};

struct tp_span {
	void *base;
	u32 count;
};

struct tp_instance {
	const void *settings;
	struct tp_span arrays[TP_MAX_ARRAYS];
};

struct tp_function {
	void (*run)(const struct tp_instance *instance, struct tp_batch *batch);
	const u32 *settings_size;
	const struct tp_array_info *arrays[TP_MAX_ARRAYS];
	const struct tp_counter_info *counters;
};
