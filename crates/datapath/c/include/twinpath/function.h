/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The interface that a network function is written against. One file is compiled twice, for BPF
 * and for the host, and all that differs is behind these calls, in platform/.
 *
 * Declarations
 *   TP_SETTINGS(type)        tp_settings(ctx) gives them. They never change: a reload makes a new
 *                            instance. The verifier removes the code that they rule out.
 *   TP_ARRAY(name, element)  name_at(ctx, index) gives an element, or NULL beyond the end. Both
 *                            engines and the control code see the same memory.
 *   TP_COLD(name, body)      name(ctx, value) calls body(ctx, value) out of line, and the verifier
 *                            checks it once. It gives -1 if it could not call. Pointers into the
 *                            frame do not survive it.
 *   TP_SCRATCH, TP_COUNTERS, TP_FUNCTION: below.
 *
 * The frame
 *   tp_data(ctx, offset, size)  `size` bytes (a constant) at `offset`, or NULL if they are not there
 *   tp_length(ctx)              the bytes that are there
 *   tp_move_head(ctx, delta)    a negative delta makes room in front; pointers do not survive it
 *   tp_trim(ctx, length)        cuts the tail off; likewise
 *   tp_set_tx_queue(ctx, queue) the Tx queue, from 0, of whichever port the frame leaves by. Only
 *                               the user engine can obey: in XDP the driver chooses.
 *
 * Shared memory
 *   tp_load, tp_store           one untorn access, in no order
 *   tp_load_ordered             after all earlier loads, and before all later ones
 *   tp_store_release            after all earlier accesses
 *   tp_add                      atomic, in no order
 *   tp_fetch_add, tp_cas        atomic and fully ordered; they give the old value
 *   tp_prefetch(address)        nothing in BPF: TP_PREFETCHES tells whether to work out the address
 *
 * tp_now_ns(ctx) is the monotonic clock as of the last tick, or the time in a capture.
 */
#pragma once

#if defined(TP_AT_TC)
#include "platform/tc.h"
#elif defined(__bpf__)
#include "platform/xdp.h"
#else
#include "platform/native.h"
#endif

#include "address.h"
#include "hash.h"
#include "wire.h"

/*
 * The kernel engine runs `find` and `act` on one packet. The user engine runs each step over a
 * whole batch before the next, so that the cache misses of up to 64 packets overlap.
 */
struct tp_steps {
	/* Optional. Works out keys into the scratch, and prefetches. What it reads from a table
	 * that packets write may be out of date when `act` runs. */
	void (*find)(struct tp_ctx *ctx);
	/* Optional, and only the user engine runs it, `rounds` times: it follows what has been
	 * fetched, and prefetches what `act` will read next. `act` may carry on from where it got
	 * to, under TP_PREFETCHES. */
	void (*ahead)(struct tp_ctx *ctx, u32 round);
	u32 rounds;
	/* Optional: whether the settings leave a round any work. Asked once a batch. */
	bool (*needs_round)(struct tp_ctx *ctx, u32 round);
	enum tp_verdict (*act)(struct tp_ctx *ctx);
	/* Built-in functions only. Sees what Linux sends out of a port whose chain names the function, in the
	 * kernel whatever the placement, with the chain in reverse and without `find`. That includes
	 * what the chain left to Linux to forward. The frame may end after the headers, may stand
	 * for many segments, and cannot change its size. Gives TP_NEXT or TP_DROP. */
	enum tp_verdict (*outbound)(struct tp_ctx *ctx);
};

#define TP_FUNCTION(...) static const struct tp_steps tp_steps = { __VA_ARGS__ }

/* For a plugin: the settings where the configuration is silent, and their bounds. */
#define TP_DEFAULTS(...) _Static_assert(1, "")
#define TP_RANGE(field, least, most) _Static_assert(1, "")

#define TP_SCRATCH_BYTES (TP_SCRATCH_WORDS * 8)

/* tp_scratch(ctx) gives room for one packet's `type`. It starts with anything in it. */
#define TP_SCRATCH(type)                               \
	tp_inline type *tp_scratch(struct tp_ctx *ctx) \
	{                                              \
		return (type *)ctx->packet->scratch;   \
	}                                              \
	_Static_assert(sizeof(type) <= TP_SCRATCH_BYTES, "the scratch is too large")

/* The rows for a list of counters. A power of two spares tp_count() a division. */
#define TP_ROWS_OF(type, ...) TP_ROWS_UP(sizeof((type[]){ __VA_ARGS__ }) / sizeof(type))
#define TP_ROWS_UP(n) (n <= 16 ? 1 : n <= 32 ? 2 : n <= 64 ? 4 : n <= 128 ? 8 : 16)
_Static_assert(TP_ROW_COUNTERS == 16 && TP_MAX_COUNTERS == 256, "TP_ROWS_UP counts on these");

/* The rows of counters beyond the first. It is tentative, and so zero without TP_COUNTERS. */
__attribute__((unused)) static const u32 tp_more_rows;

/* Names counters for `status`: TP_COUNTERS([0] = TP_DROPS("too_fast"), [1] = TP_COUNTS("seen")). */
#ifdef __bpf__
#define TP_COUNTERS(...) static const u32 tp_more_rows = TP_ROWS_OF(char, __VA_ARGS__) - 1
#define TP_DROPS(name) 0
#define TP_COUNTS(name) 0
#else
__attribute__((unused)) static const struct tp_counter_info tp_counter_info[TP_MAX_COUNTERS];
#define TP_COUNTERS(...)                                                                        \
	static const struct tp_counter_info tp_counter_info[TP_MAX_COUNTERS] = { __VA_ARGS__ }; \
	static const u32 tp_more_rows = TP_ROWS_OF(struct tp_counter_info, __VA_ARGS__) - 1
/* clang-format off */
#define TP_DROPS(name) { name, true }
#define TP_COUNTS(name) { name, false }
/* clang-format on */
#endif

TP_ARRAY(tp_counters, struct tp_counters);

tp_inline struct tp_headers *tp_headers(struct tp_ctx *ctx)
{
	return &ctx->packet->headers;
}

tp_inline const struct tp_flow *tp_flow(struct tp_ctx *ctx)
{
	return &ctx->packet->headers.flow;
}

/* The CPU or worker, from 0. No two packets are in one CPU slot at once. */
tp_inline u32 tp_lane(struct tp_ctx *ctx)
{
	return ctx->cpu_slot->number;
}

tp_inline void tp_count(struct tp_ctx *ctx, u32 counter)
{
	u32 row = tp_lane(ctx) * tp_stage(ctx)->ports + ctx->packet->port;
	struct tp_counters *counters = tp_counters_at(
		ctx, row * (tp_more_rows + 1) + (counter / TP_ROW_COUNTERS & tp_more_rows));

	if (counters)
		counters->value[counter % TP_ROW_COUNTERS]++;
}

tp_inline enum tp_verdict tp_drop(struct tp_ctx *ctx, u32 reason)
{
	tp_count(ctx, reason);
	return TP_DROP;
}

/* Multiplies where it would divide: 2^52 / 10^9 is 4503600, to one part in ten million. */
tp_inline u32 tp_seconds(u64 ns)
{
	return (ns >> 20) * 4503600 >> 32;
}

tp_inline u32 tp_now_seconds(struct tp_ctx *ctx)
{
	return tp_seconds(tp_now_ns(ctx));
}
