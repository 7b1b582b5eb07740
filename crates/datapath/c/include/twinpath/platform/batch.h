/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* How Rust calls the native build of a chain. Rust is generated from it. */
#pragma once

#include "../engine.h"

#define TP_BATCH 64

struct tp_frame {
	u8 *start;
	u8 *end;
	u8 *floor; /* the head may move down to here */
	u32 missing; /* bytes that the frame had beyond `end`, in a capture */
	u32 verdict;
	u32 tx_queue; /* plus one; zero leaves the choice to the worker */
	struct tp_packet packet;
};

/* Frames from one port. */
struct tp_batch {
	struct tp_stage stage;
	struct tp_cpu_slot *cpu_slot;
	u32 owner;
	u32 active_count;
	struct tp_frame *active[TP_BATCH]; /* those that the next function is to see, in order */
	struct tp_frame frames[TP_BATCH];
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

/* One instance of a function. `arrays` is in the order of tp_function.arrays. */
struct tp_instance {
	const struct tp_function *function;
	const void *settings;
	struct tp_span arrays[TP_MAX_ARRAYS];
};

struct tp_function {
	/* Gives every active frame a verdict, and leaves active those with TP_NEXT. */
	void (*run)(const struct tp_instance *instance, struct tp_batch *batch);
	const u32 *settings_size;
	const struct tp_array_info *arrays[TP_MAX_ARRAYS]; /* without a name where unused */
	const struct tp_counter_info *counters; /* likewise */
	const u32 *more_rows; /* of counters, beyond the first */
};
