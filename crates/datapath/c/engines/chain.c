/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The user engine's way through a chain: what engines/xdp.c does with tail calls. */
#include "../core/account.h"
#include "../core/tap_layout.h"
#include "../core/lower.h"
#include "entry.h"

void tp_run_chain(struct tp_batch *batch, u32 first, u32 count, const struct tp_instance *stages,
		  u32 stage_count)
{
	const struct tp_instance *egress = &stages[stage_count - 1];
	struct tp_totals *totals = &batch->cpu_slot->totals[batch->stage.port], sum = { 0 };
	struct tp_frame *frames = &batch->frames[first];
	struct tp_frame *leaving[TP_BATCH];
	u32 leavers = 0;

	for (u32 i = 0; i < count; i++) {
		batch->active[i] = &frames[i];
		__builtin_prefetch(frames[i].start);
	}
	batch->active_count = count;
	for (const struct tp_instance *stage = stages; stage != egress && batch->active_count;
	     stage++)
		stage->function->run(stage, batch);

	for (u32 i = 0; i < count; i++) {
		struct tp_frame *frame = &frames[i];

		if (tp_needs_egress(&frame->packet, frame->verdict)) {
			batch->active[leavers] = frame;
			leaving[leavers++] = frame;
		} else if (frame->verdict != TP_HELD) {
			tp_account(&sum, &frame->packet, frame->verdict);
		}
	}
	batch->active_count = leavers;
	if (leavers)
		egress->function->run(egress, batch);
	for (u32 i = 0; i < leavers; i++)
		tp_account(&sum, &leaving[i]->packet, leaving[i]->verdict);
	totals->dropped += sum.dropped;
	totals->passed += sum.passed;
	totals->forwarded += sum.forwarded;
	totals->delivered += sum.delivered;
}

void tp_enter_lower(struct tp_batch *batch, u32 count, const struct tp_lower *lower, u32 number,
		    struct tp_arrival *arrivals)
{
	for (u32 i = 0; i < count; i++)
		__builtin_prefetch(batch->frames[i].start, 1);
	for (u32 i = 0; i < count; i++) {
		struct tp_frame *frame = &batch->frames[i];
		struct tp_ctx ctx = tp_context(NULL, batch, frame);

		frame->verdict = tp_lower_enter(&ctx, lower, number, &arrivals[i]);
	}
}

void tp_leave_lower(struct tp_batch *batch, u32 count, const struct tp_arrival *arrivals, u32 port)
{
	for (u32 i = 0; i < count; i++) {
		struct tp_frame *frame = &batch->frames[i];
		struct tp_ctx ctx = tp_context(NULL, batch, frame);

		frame->verdict = tp_lower_leave(&ctx, &arrivals[i], port, frame->verdict);
	}
}

u32 tp_fate_of(const struct tp_frame *frame)
{
	struct tp_totals totals = { 0 };

	tp_account(&totals, &frame->packet, frame->verdict);
	if (totals.dropped)
		return TP_FATE_DROPPED;
	if (totals.delivered)
		return TP_FATE_DELIVERED;
	return totals.passed ? TP_FATE_PASSED : TP_FATE_FORWARDED;
}
