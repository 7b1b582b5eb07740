/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Stands in for a function of a chosen weight: it spends CPU time on checksums, and a cache miss on
 * an array. Every packet goes on as it came.
 */
#include <twinpath/checksum.h>

#include "synthetic_layout.h"

enum {
	SYNTHETIC_RIGHT,
	SYNTHETIC_WRONG,
	SYNTHETIC_TOUCHED
};

TP_SETTINGS(struct synthetic_settings);
TP_ARRAY(synthetic_lines, struct synthetic_line);
TP_ARRAY(synthetic_draws, struct synthetic_line); /* how many numbers each CPU slot has drawn */
TP_SCRATCH(u32); /* the packet's line */
TP_COUNTERS([SYNTHETIC_RIGHT] = TP_COUNTS("right_sums"),
	    [SYNTHETIC_WRONG] = TP_COUNTS("wrong_sums"),
	    [SYNTHETIC_TOUCHED] = TP_COUNTS("lines_touched"));

/* The CPU slot's next number: a counter, scrambled so that no prefetcher finds a stride in it. */
tp_inline u64 synthetic_draw(struct tp_ctx *ctx)
{
	const u64 golden = 0x9e3779b97f4a7c15;
	struct synthetic_line *draws = synthetic_draws_at(ctx, tp_lane(ctx));
	u64 number;

	if (!draws)
		return 0;
	number = (++draws->count + ((u64)tp_lane(ctx) << 48)) * golden;
	return (number ^ number >> 32) * golden;
}

tp_inline void synthetic_find(struct tp_ctx *ctx)
{
	if (!tp_settings(ctx)->lines)
		return;
	*tp_scratch(ctx) = tp_hash_range(synthetic_draw(ctx), tp_settings(ctx)->lines);
	if (TP_PREFETCHES)
		tp_prefetch(synthetic_lines_at(ctx, *tp_scratch(ctx)));
}

/* CPU slots that meet in a line may lose a count, which an atomic would charge every packet for. */
tp_inline void synthetic_touch(struct tp_ctx *ctx)
{
	struct synthetic_line *line = synthetic_lines_at(ctx, *tp_scratch(ctx));
	u64 count;

	if (!line)
		return;
	count = tp_load(&line->count);
	tp_store(&line->count, count + 1);
	if (!count)
		tp_count(ctx, SYNTHETIC_TOUCHED);
}

/* Out of line, so that the verifier follows one call for each turn of the loop, and no branch. */
tp_inline int synthetic_sum_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u16 length = headers->end - headers->l4;
	int sum = tp_sum_bytes(ctx, headers->l4, length);
	bool right =
		sum >= 0 && tp_fold(tp_sum_pseudo_header(&headers->flow, length) + sum) == 0xffff;

	tp_count(ctx, right ? SYNTHETIC_RIGHT : SYNTHETIC_WRONG);
	return 0;
}
TP_COLD(synthetic_sum, synthetic_sum_body);

tp_inline bool synthetic_has_checksum(const struct tp_headers *headers)
{
	const struct tp_flow *flow = &headers->flow;

	return (flow->protocol == TP_TCP || flow->protocol == TP_UDP) &&
	       !(headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT));
}

tp_inline enum tp_verdict synthetic_act(struct tp_ctx *ctx)
{
	if (tp_settings(ctx)->lines)
		synthetic_touch(ctx);
	if (!synthetic_has_checksum(tp_headers(ctx)))
		return TP_NEXT;
#pragma nounroll
	for (u32 i = 0; i < SYNTHETIC_MAX_CHECKSUMS && i < tp_settings(ctx)->checksums; i++)
		synthetic_sum(ctx, 0);
	return TP_NEXT;
}

TP_FUNCTION(.find = synthetic_find, .act = synthetic_act);
